"""What a store holds back after a restore or a recovery."""
