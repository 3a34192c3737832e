"""Attacks with limited access, and published ones. They propose evasions and prove nothing."""
