"""What `steadydet monitor` prints and writes."""
