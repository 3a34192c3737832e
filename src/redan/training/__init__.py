"""Training ordinary detectors: choosing columns, holding rows out, fitting and judging."""
