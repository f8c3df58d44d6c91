"""RFC 3161 timestamps on anchors."""
