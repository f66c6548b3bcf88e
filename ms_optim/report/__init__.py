"""Turns a Monitor's log into findings and one page."""
