"""Upgrades for the records of `schema/tail.py`."""

from hecompile.runtime.formats.migrations import Upgrades

UPGRADES: Upgrades = {}
