"""Detectors that cost more to get past."""
