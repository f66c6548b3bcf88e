"""The keys of a checkpoint, and reading those of any release or library."""
