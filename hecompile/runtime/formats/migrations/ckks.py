"""Upgrades for the records of `schema/ckks.py`."""

from hecompile.runtime.formats.migrations import Upgrades

UPGRADES: Upgrades = {}
