"""The backend that runs a program with MindSpore's own ops."""
