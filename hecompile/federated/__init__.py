"""Computing among several parties under a threshold key, which no one of them holds.

A protocol is a coordinator that polls (`polling`) and members that answer, in signed `messages`.
`members` says who they are, and each keeps a `journal`. The same bytes travel within one process,
over HTTP (`relay` and `attendance`), or through `flower`. docs/federated.md says who learns what.
`training` and a program's `committee` start by making a `joint_key`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hecompile.crypto.rlwe.threshold.ledger import RefusalError
from hecompile.federated.averaging.local import Average, average
from hecompile.federated.averaging.remote import coordinate_average, join_average
from hecompile.federated.polling import RoundError

# Imported at first use, so that averaging never loads onnx.
_HOMES = {
    "Committee": "committee",
    "train": "training.parties",
    "coordinate_training": "training.parties",
    "join_training": "training.parties",
}

if TYPE_CHECKING:
    from hecompile.federated.committee import Committee
    from hecompile.federated.training.parties import coordinate_training, join_training, train
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


__all__ = [
    "Average",
    "Committee",
    "RefusalError",
    "RoundError",
    "average",
    "coordinate_average",
    "coordinate_training",
    "join_average",
    "join_training",
    "train",
]
