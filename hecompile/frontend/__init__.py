"""ONNX to the graph."""

from hecompile.frontend.importer import Imported, Layer, import_model

__all__ = ["Imported", "Layer", "import_model"]
