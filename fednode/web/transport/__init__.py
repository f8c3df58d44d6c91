"""HTTP/1.1 in the trio task tree, with bounds on all that a client can make it hold."""
