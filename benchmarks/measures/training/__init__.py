"""Speed, memory and accuracy of training runs."""
