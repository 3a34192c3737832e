"""Errors, limits, atomic writes and the `.redan` container."""
