"""How files hold the client's grid for tree ensembles."""

from hecompile.runtime.formats.schema import Array, Record, stores
from hecompile.runtime.interface import grid


@stores(grid.Compare)
class Compare(Record):
    name: str
    source: str
    columns: Array
    start: Array
    step: Array
    base: int
    digits: int


@stores(grid.RankDigits)
class RankDigits(Record):
    name: str
    source: str
    columns: Array
    places: tuple[int, ...]
    dtype: str


GridStep = Compare | RankDigits
