"""Builds and runs the step, and answers questions about it."""
