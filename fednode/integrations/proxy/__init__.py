"""`fednode proxy`: relays MCP between any client and any server, and stops at what is governed."""
