"""The audit: the referee, the runner and the result."""
