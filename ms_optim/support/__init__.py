"""Plumbing that knows nothing of optimizers."""
