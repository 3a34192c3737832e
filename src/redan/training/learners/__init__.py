"""Classifiers that no library offers whole. Each is fitted and scored by a library, and lowers itself."""
