"""Flow records of Argus, CICFlowMeter and Zeek: the only parsers of these layouts."""
