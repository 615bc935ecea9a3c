"""One lowering for each family of ONNX operators. Importing a module registers its operators."""

from hecompile.frontend.operators import (
    convolution,
    documents,
    elementwise,
    lookups,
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
    "convolution",
    "documents",
    "elementwise",
    "lookups",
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
