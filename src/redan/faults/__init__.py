"""Bit-level faults in a model's parameters, and protection against them."""
