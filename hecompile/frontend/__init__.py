"""Turns an ONNX model into a graph for one row, with the client's steps before and after it.

`importer` drives it. `onnx` reads and walks the model, `operators` and `trees` lower each node with
the primitives of `builder`, and `simplify` restates what only several nodes together show. A new
operator goes in `operators`.
"""

from hecompile.frontend.importer import Imported, Layer, import_model

__all__ = ["Imported", "Layer", "import_model"]
