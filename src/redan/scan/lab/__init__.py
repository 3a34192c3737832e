"""Real probes between two network namespaces that can reach nothing else."""
