"""Measure the memory that the machine has and that processes hold, and set the budgets."""
