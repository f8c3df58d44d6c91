"""This peer's own anchors: signing, cosignatures and publication."""
