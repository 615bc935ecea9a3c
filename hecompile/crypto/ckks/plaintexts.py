"""Plaintexts on a device, each stored at its period."""

from hecompile.crypto.ring.arithmetic import plain_length as plain_length
