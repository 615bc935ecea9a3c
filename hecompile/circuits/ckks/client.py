"""The client's side of a circuit: the keys that it needs, its inputs encrypted, its outputs read."""

from hecompile.crypto.rlwe.keys import KeyHolder as KeyHolder
from hecompile.crypto.rlwe.keys import PublicEncryptor as PublicEncryptor
