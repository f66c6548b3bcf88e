"""What the user asks for: a class, its arguments and groups, checked and put in one form."""
