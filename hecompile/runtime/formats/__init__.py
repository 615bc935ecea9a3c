"""hecompile's own files: programs, keys, requests and responses.

A new kind of file is a subclass of `StoredFile`, listed in `description`. A new record or field is
declared in `schema`, and `migrations` brings older files up to it.
"""
