import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("HECOMPILE_TOKEN", "HECOMPILE_ADMIN_TOKEN", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "*")
