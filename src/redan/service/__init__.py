"""A detector behind HTTP: `redan serve`."""
