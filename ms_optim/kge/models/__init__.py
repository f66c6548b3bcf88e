"""Score functions and losses, with their gradients."""
