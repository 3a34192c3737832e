"""Terminal and HTML views of saved results."""
