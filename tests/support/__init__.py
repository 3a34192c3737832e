"""Synthetic data, small models and brute-force twins that the tests share."""
