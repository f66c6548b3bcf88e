"""What a step keeps: its formats in memory, its names, and its checkpoints."""
