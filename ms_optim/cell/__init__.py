"""The `Optimizer` base class, and reading a declaration from a subclass."""
