"""Attacks from the literature. They propose evasions and prove nothing."""
