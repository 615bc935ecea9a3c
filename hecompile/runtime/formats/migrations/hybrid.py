"""Upgrades for the records of `schema/hybrid.py`, which began with version 2."""

from hecompile.runtime.formats.migrations import Upgrades

UPGRADES: Upgrades = {}
