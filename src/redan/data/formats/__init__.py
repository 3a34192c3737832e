"""Readers of file formats. Each turns bytes into a `RawTable`."""
