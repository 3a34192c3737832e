"""Engines: for each form of model, what every single change of one parameter does to the verdicts."""
