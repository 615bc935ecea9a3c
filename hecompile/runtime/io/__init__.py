"""Users' files: one reader for each format of rows, one writer for each format of outputs."""
