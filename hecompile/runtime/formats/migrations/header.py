"""Upgrades for the records of `schema/header.py`."""

from hecompile.runtime.formats.migrations import Upgrades, adding

UPGRADES: Upgrades = {2: {"Header": adding(notes=0, parameters="", circuit="")}}
