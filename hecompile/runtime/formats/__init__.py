"""hecompile's own files: programs, keys, requests and responses."""
