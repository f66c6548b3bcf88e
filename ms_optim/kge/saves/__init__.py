"""Saved embeddings and checkpoints, on disk."""
