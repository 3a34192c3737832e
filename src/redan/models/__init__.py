"""Models from any library, seen as scores and lowered to plain arrays."""
