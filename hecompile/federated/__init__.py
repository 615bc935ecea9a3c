"""Computing among several parties under a threshold key, which no one of them holds.

A protocol is a coordinator that polls (`polling`) and members that answer, in signed `messages`.
`members` says who they are, and each keeps a `journal`. The same bytes travel within one process,
over HTTP (`relay` and `attendance`), or through `flower`. docs/federated.md says who learns what.
"""

from hecompile.crypto.rlwe.threshold.ledger import RefusalError
from hecompile.federated.averaging.local import Average, average
from hecompile.federated.averaging.remote import coordinate_average, join_average
from hecompile.federated.polling import RoundError

__all__ = ["Average", "RefusalError", "RoundError", "average", "coordinate_average", "join_average"]
