"""The experiments of published papers, run again on the data at hand."""
