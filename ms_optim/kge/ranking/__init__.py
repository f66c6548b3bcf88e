"""What trained tables answer: ranks, the best triples and similar rows."""
