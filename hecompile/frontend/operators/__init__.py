"""How each ONNX operator is lowered to the builder's primitives, in a module for each family.

A new operator goes in the module of its family, under `@operator` from `registry`. A new module is
imported here, which registers it. `table` prints the list for docs/models.md.
"""

from hecompile.frontend.operators import (
    casts,
    convolution,
    documents,
    elementwise,
    lookups,
    missing_values,
    ml,
    movement,
    normalization,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    svm,
)
from hecompile.frontend.trees import operators as trees

__all__ = [
    "casts",
    "convolution",
    "documents",
    "elementwise",
    "lookups",
    "missing_values",
    "ml",
    "movement",
    "normalization",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "resize",
    "svm",
    "trees",
]
