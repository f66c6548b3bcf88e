"""The Cell that every optimizer is, and what it builds and runs."""
