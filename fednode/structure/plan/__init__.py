"""Plans: what a run that is bound to one may do next."""
