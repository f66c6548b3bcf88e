"""What the user asks for: arguments, groups and rates, checked and put in one form."""
