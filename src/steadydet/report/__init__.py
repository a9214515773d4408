"""Events, and how people see them."""
