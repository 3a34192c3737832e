"""Port scans: a detector for connection logs, the scanners that test it, and a lab of real probes."""
