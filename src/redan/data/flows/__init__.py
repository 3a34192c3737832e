"""Flow records of every sensor: the only parsers of their layouts."""
