"""`average`: every party of a round in one process, exchanging the real messages."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hecompile.common.arrays import Floats
from hecompile.errors import InputError
from hecompile.federated.averaging.coordinator import coordinate
from hecompile.federated.averaging.member import Member
from hecompile.federated.averaging.rules import Rules
from hecompile.federated.averaging.update import Update
from hecompile.federated.journal import Journal
from hecompile.federated.members import Identity


@dataclass(frozen=True, eq=False)
class Average:
    """The result of `average`."""

    mean: Floats
    rejected: list[int]
    """The indices of the updates that screening left out."""
    clipped: list[int]
    """The indices of the updates that their owners scaled down to the clip."""
    clip: float
    noise: float
    """The deviation of the noise that differential privacy added to each value of the mean."""
    upload_bytes: int
    """The size of one member's encrypted update."""


def average(
    updates: Sequence[ArrayLike],
    threshold: int | None = None,
    *,
    weights: Sequence[float] | None = None,
    unclipped: Collection[int] = (),
    **options: Any,
) -> Average:
    """The weighted mean of arrays of one shape, under a key that takes `threshold` of their owners.

    `weights` are example counts, which only `max_weight` caps. The owners of the updates in
    `unclipped` cheat, and skip the clipping. `options` are the fields of `Rules`: `clip`,
    `defence`, `attackers`, `max_weight`, `epsilon`, `delta`, `rounds` and `reveal_to_auditor`.
    """
    arrays, own = _arrays(updates), []
    counts = [1.0] * len(arrays) if weights is None else list(weights)
    if len(counts) != len(arrays):
        raise InputError(f"there are {len(arrays)} updates, and {len(counts)} weights")
    for index, (array, count) in enumerate(zip(arrays, counts, strict=True)):
        try:
            update = Update.of({"": array}, count)
        except InputError as error:
            raise InputError(f"update {index}: {error}") from error
        own.append(replace(update, norm=0) if index in unclipped else update)
    defaults = {"threshold": threshold, "max_weight": max((u.weight for u in own), default=1)}
    rules = Rules.of(len(arrays), defaults | options)
    rules.check_size(arrays[0].size)

    identities = {str(index): Identity() for index in range(len(arrays))}
    keys = {name: identity.public for name, identity in identities.items()}
    members: dict[str, Member] = {}

    def exchange(requests: Mapping[str, bytes], largest: int) -> dict[str, bytes]:
        return {name: members[name].answer(request) for name, request in requests.items()}

    with ExitStack() as journals:
        for (name, identity), update in zip(identities.items(), own, strict=True):
            journal = journals.enter_context(closing(Journal()))
            members[name] = Member(name, identity, journal, update, set(keys.values()), rules)
        outcome = coordinate(exchange, list(members), rules, keys)
    rejected = [index for index in range(len(own)) if str(index) not in outcome.included]
    clipped = [index for index, update in enumerate(own) if update.norm > outcome.clip]
    mean = outcome.mean.reshape(arrays[0].shape)
    return Average(mean, rejected, clipped, outcome.clip, outcome.noise, outcome.upload_bytes)


def _arrays(updates: Sequence[ArrayLike]) -> list[Any]:
    try:
        arrays = [np.asarray(update) for update in updates]
    except ValueError as error:
        raise InputError(
            "an update is one array; join its layers with numpy.concatenate"
        ) from error
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise InputError(
                f"update {index} has the shape {array.shape}, and update 0 has {arrays[0].shape}"
            )
    return arrays
