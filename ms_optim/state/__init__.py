"""What a step keeps, by name, and its checkpoints."""
