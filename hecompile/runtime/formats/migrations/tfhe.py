"""Upgrades for the records of `schema/tfhe.py`."""

from hecompile.runtime.formats.migrations import Upgrades

UPGRADES: Upgrades = {}
