"""A partition's tables, behind one writer and many readers."""
