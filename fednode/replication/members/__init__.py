"""What the owner of a replicated partition, and each replica's operator, do with manifests."""
