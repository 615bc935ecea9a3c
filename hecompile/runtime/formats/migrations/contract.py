"""Upgrades for the records of `schema/contract.py`."""

from typing import Any

from hecompile.common.arrays import Arrays
from hecompile.runtime.formats.migrations import Upgrades, adding

_AS_DECRYPTED: object = {"is": "Decoding", "codings": {}, "alarms": [], "values_per_key": None}


def _contract_to_2(contract: dict[str, Any], arrays: Arrays) -> None:
    adding(decoding=_AS_DECRYPTED)(contract, arrays)
    contract["ranges"] = {name: [r["low"], r["high"]] for name, r in contract["ranges"].items()}


UPGRADES: Upgrades = {2: {"Contract": _contract_to_2}}
