"""Upgrades for the records of `schema/interface.py`."""

from hecompile.runtime.formats.migrations import Upgrades

UPGRADES: Upgrades = {}
