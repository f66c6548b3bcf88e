"""What MindSpore expects of an optimizer: its attributes, hooks, loader and export."""
