"""Applies a rule to the rows of a table, with a kernel, with MindSpore's ops or with NumPy."""
