"""What every layer shares: errors, limits, arrays, compilation, safe outputs and the `.redan` file."""
