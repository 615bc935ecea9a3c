"""Finding a model's columns by name, in a table or a data frame."""

import re
from collections import Counter
from collections.abc import Sequence

from hecompile.errors import InputError

_MOST_SHOWN = 8


def folded(name: str) -> str:
    """Exporters turn the spaces of a column's name into underscores."""
    return re.sub(r"[\s_]", "_", name.strip().casefold())


def frame_header(rows: object) -> list[str]:
    """The folded names of a data frame's columns. Anything else has none."""
    names = list(getattr(rows, "columns", ()))
    return list(map(folded, names)) if all(isinstance(name, str) for name in names) else []


def find_columns(header: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where the `wanted` columns are, or None if nothing speaks against taking them in order."""
    counts, places = Counter(header), {name: place for place, name in enumerate(header)}
    if not any(counts[name] for name in wanted):
        return None
    unclear = [name for name in wanted if counts[name] != 1]
    if not unclear:
        return [places[name] for name in wanted]
    named = list(filter(None, header))
    if len(named) == len(wanted) and all(
        name == own or not counts[own] for name, own in zip(named, wanted, strict=True)
    ):
        return None  # Some were renamed, and none has moved.
    more = f" and {len(unclear) - _MOST_SHOWN} more" * (len(unclear) > _MOST_SHOWN)
    raise InputError(
        f"the columns {unclear[:_MOST_SHOWN]}{more} are missing or repeated; name the columns "
        "as they were named in the calibration rows"
    )
