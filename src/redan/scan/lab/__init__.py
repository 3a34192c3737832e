"""The scan lab: real probes between two network namespaces that can reach nothing else."""
