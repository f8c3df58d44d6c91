"""Shows runs, policies and verified bundles to people. Nothing here proves anything itself."""
