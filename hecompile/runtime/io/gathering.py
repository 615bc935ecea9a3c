"""Rows that are read piece by piece, joined without holding their numbers in memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing

import numpy as np

from hecompile.common import disk
from hecompile.runtime.interface.conversion import Arranged, Unreadable
from hecompile.runtime.interface.rows import count, slabs
from hecompile.runtime.interface.steps import ModelInput


def concatenated(
    parts: Iterable[Arranged], inputs: Sequence[ModelInput], divisor: float = 1
) -> Arranged:
    """The parts, which hold the same inputs, one after another. Numbers are divided on the way."""
    texts, bad_rows, causes = defaultdict(list), defaultdict(list), dict[str, str]()
    numeric: list[ModelInput] = []
    done = 0
    with closing(disk.Spool()) as spool:
        for part in parts:
            numeric = [spec for spec in inputs if spec.name in part and not spec.is_text]
            for slab in slabs(part) if numeric else ():
                flat = [slab[spec.name].reshape(-1, spec.size) for spec in numeric]
                spool.write((np.concatenate(flat, axis=1, dtype=np.float64) / divisor).tobytes())
            for spec in (spec for spec in inputs if spec.name in part and spec.is_text):
                texts[spec.name].append(part[spec.name].reshape(-1, *spec.shape))
            for name, unreadable in part.unreadable.items():
                bad_rows[name].append(unreadable.rows + done)
                causes.setdefault(name, unreadable.cause)
            done += count(part)
        table = np.frombuffer(spool.view()).reshape(done, sum(spec.size for spec in numeric))
    rows, start = Arranged(), 0
    for spec in numeric:
        rows[spec.name] = table[:, start : (start := start + spec.size)].reshape(-1, *spec.shape)
    for name in list(texts):
        rows[name] = np.concatenate(texts.pop(name))
    for name, cause in causes.items():
        rows.unreadable[name] = Unreadable(np.concatenate(bad_rows[name]), cause)
    return rows
