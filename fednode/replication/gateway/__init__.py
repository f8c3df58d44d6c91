"""The JSON API and the console of a replicated partition, served by an ordinary client of it."""
