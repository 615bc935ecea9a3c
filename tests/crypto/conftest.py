import random
from types import SimpleNamespace

import pytest

from hecompile.crypto.rlwe import sampling


@pytest.fixture
def seeded(monkeypatch):
    """Makes the samplers repeatable, by replacing the one source of their keys."""
    source = SimpleNamespace(token_bytes=random.Random(0).randbytes)
    monkeypatch.setattr(sampling, "secrets", source)
