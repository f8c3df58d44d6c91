"""What an application can ask of a peer, over gRPC or in the same process."""
