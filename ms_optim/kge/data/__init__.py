"""Reading a knowledge graph, and sampling batches from it."""
