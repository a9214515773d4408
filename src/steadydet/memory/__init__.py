"""What the machine has, what we hold, and the budget."""
