"""The tables, each with the SQL that reads and writes it."""
