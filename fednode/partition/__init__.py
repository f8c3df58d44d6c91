"""One partition: the commit path, queries, the census and disclosure."""
