"""One reader for each file format. Each gives a file's cells as `RawTable`s."""
