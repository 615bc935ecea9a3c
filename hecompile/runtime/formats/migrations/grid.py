"""Upgrades for the records of `schema/grid.py`."""

from hecompile.runtime.formats.migrations import Upgrades

UPGRADES: Upgrades = {}
