"""State divided among the ranks of a job."""
