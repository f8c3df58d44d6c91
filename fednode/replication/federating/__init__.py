"""What a replica does differently from a single peer, towards the other members."""
