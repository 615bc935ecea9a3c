"""Upgrades for the records of `schema/header.py`."""

from hecompile.runtime.formats.migrations import Upgrades

UPGRADES: Upgrades = {}
