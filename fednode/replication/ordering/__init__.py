"""Agreeing on the order of packets, by their hashes. CometBFT does the agreeing."""
