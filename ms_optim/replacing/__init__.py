"""Our classes under MindSpore's names."""
