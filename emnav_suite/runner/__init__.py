"""Plan the missing runs, and make them in parallel processes."""
