"""Data, timing, servers and workloads that the benchmarks use."""
