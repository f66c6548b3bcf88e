"""What surrounds an optimizer in a run: `TrainStep`, batch norm, and saving shards."""
