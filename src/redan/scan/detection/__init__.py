"""The parts of a scan detector: the classifier of single records, and the memory of failed contacts."""
