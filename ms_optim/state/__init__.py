"""What a step keeps, by name."""
