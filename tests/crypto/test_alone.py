"""`hecompile.crypto` is usable with no circuit."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from hecompile.crypto.ckks.encoding import decode, encode
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.ring import Ring
from hecompile.crypto.rlwe.encryption import decrypt, encrypt
from hecompile.crypto.rlwe.keys import SecretKey
from hecompile.crypto.rlwe.switching import ROTATE, SQUARE, Key, SizedKey


def test_multiply_and_rotate():
    ring, scale = Ring.of_bits(8192, [48, 40, 40], [48]), 2.0**40
    secret = SecretKey(Context(ring))
    relinearize = secret.switching_key(SizedKey(Key(SQUARE, special=1), limbs=3))
    rotate = secret.switching_key(SizedKey(Key(ROTATE, special=1, step=3), limbs=2))
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, ring.slots))

    x = encrypt(secret, encode(a, scale, ring.degree))
    y = encrypt(secret.public_key(), encode(b, scale, ring.degree))
    result = rotate.apply(relinearize.apply(x * y).rescaled())

    slots = decode(decrypt(secret, result).floats(), scale**2 / ring.primes[-1])
    assert np.abs(slots - np.roll(a * b, -3)).max() < 1e-6


def test_it_imports_nothing_above_it_and_not_seal():
    script = (
        "import sys, hecompile.crypto.rlwe.encryption, hecompile.crypto.ckks.plaintexts;"
        "print(*sys.modules)"
    )
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    packages = {name.split(".")[1] for name in names if name.startswith("hecompile.")}
    assert packages == {"crypto", "common", "errors"} and "seal" not in names


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs/cryptography.md").read_text()
    blocks = re.findall(r"(?s)```python\n(.*?)```", page)
    assert len(blocks) == 3 and all("assert" in block for block in blocks)
    exec("".join(blocks), {})
