"""The kernel cache saves time when it can, and never stops a run."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from numba import types

from hecompile.common import jit, kernel_cache

SOURCE = """
from pathlib import Path
from hecompile.common.jit import cached_njit

@cached_njit(inlines=[Path(__file__).with_name("inlined.py")])
def triple(x):
    return 3 * x
"""


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs a function as a new process would, and says whether it had to be compiled."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kernel_cache, "refusals", [])
    (tmp_path / "kernels.py").write_text(SOURCE)
    (tmp_path / "inlined.py").write_text("")

    def run(call=lambda triple: triple(5)):
        jit._source.cache_clear()
        spec = importlib.util.spec_from_file_location("kernels", tmp_path / "kernels.py")
        monkeypatch.setitem(sys.modules, "kernels", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        assert call(module.triple) == 15
        return bool(module.triple.stats.cache_misses)

    return run


def test_code_is_compiled_once_for_each_version_of_its_sources(compiles, tmp_path):
    assert [compiles(), compiles()] == [True, False]
    (tmp_path / "inlined.py").write_text("# changed")
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda code: code[:-1], lambda code: code.replace(b"\x48", b"\x49", 3)],
    ids=["empty", "cut", "flipped"],
)
def test_a_damaged_entry_is_replaced(compiles, tmp_path, damage):
    compiles()
    (entry,) = (tmp_path / "cache/hecompile").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_full_disk_costs_only_time(compiles, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    compiled = [compiles(), compiles()]
    assert compiled == [True, True] and len(kernel_cache.refusals) == 2
    assert not list((tmp_path / "cache/hecompile").iterdir())


def test_a_read_only_cache_is_still_read(compiles, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    compiles()
    monkeypatch.setattr(Path, "mkdir", refuse)  # Permissions would not stop root.
    assert not compiles()
    (tmp_path / "inlined.py").write_text("# changed")
    assert compiles() and "Read-only" in kernel_cache.refusals[0]


def test_the_next_folder_takes_what_the_first_refuses(compiles, tmp_path, monkeypatch):
    folders = [tmp_path / "kernels.py" / "no folder", tmp_path / "home"]
    monkeypatch.setattr(kernel_cache, "folders", lambda: folders)
    assert [compiles(), compiles()] == [True, False] and not kernel_cache.refusals


def test_kernels_run_if_numba_changes_its_private_names(compiles, monkeypatch):
    def call(triple):
        return jit.entry_point(triple, (types.int64,))(5)

    assert [compiles(call), compiles(call)] == [True, False]
    monkeypatch.delattr(jit.compiler.CompileResult, "_rebuild")
    monkeypatch.delattr(jit.compiler.CompileResult, "_reduce")
    assert compiles(call)


def python(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_warming_covers_every_kernel_which_then_loads_without_the_compiler():
    package, pattern = Path(jit.__file__).parents[1], r"(?m)^@(?:routine|kernel|cached_njit)\("
    sources = [path.read_text() for path in package.rglob("*.py") if "cuda" not in path.parts[-2:]]
    assert not any(re.search(r"jit\([^`]*cache=True[^`\n]*\n", source) for source in sources)
    count = sum(len(re.findall(pattern, source)) for source in sources)
    assert f"{count} kernels are ready" in python("from hecompile.cli.warm import *; warm()").stderr
    loaded = python(
        "import sys; from hecompile.crypto.rlwe import encryption;"
        "from hecompile.crypto.ring.cpu.team import ROUTINES;"
        "print(len([get() for get in ROUTINES]) > 10, 'numba.np.arraymath' in sys.modules)"
    )
    assert loaded.stdout.split() == ["True", "False"]
