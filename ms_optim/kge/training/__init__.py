"""A run: its worker processes, their steps, and what is shown and kept of it."""
