"""Data flow between the spans of a trace, for the import and for spans that wait."""
