"""One peer, put together from its directory. It may be embedded or served."""
