"""Upgrades for the records of `schema/contract.py`."""

from hecompile.runtime.formats.migrations import Upgrades, adding

_AS_DECRYPTED: object = {"is": "Decoding", "codings": {}, "alarms": [], "values_per_key": None}

UPGRADES: Upgrades = {2: {"Contract": adding(decoding=_AS_DECRYPTED)}}
