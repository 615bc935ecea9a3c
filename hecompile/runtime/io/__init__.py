"""Users' own files of rows and of outputs.

Each format has a module here, and an entry in `readers` or `writers`, which choose by suffix. The
files that hecompile itself defines, such as keys, are in `runtime.formats`.
"""
