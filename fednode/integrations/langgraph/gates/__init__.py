"""A gate before each thing that a graph can run."""
