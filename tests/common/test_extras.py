import json
import shlex
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

import hecompile
from hecompile.common.extras import install_command


def test_a_missing_extra_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    for name in [name for name in sys.modules if name.startswith("hecompile.runtime.http")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(hecompile.ResourceError, match=r"'httpx'.*pip install .*\[serve\]"):
        _ = hecompile.query


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        ({"url": "file:///my%20src", "dir_info": {"editable": True}}, ["-e", "/my src[serve]"]),
        ({"url": "file:///a.whl", "archive_info": {}}, ["/a.whl[serve]"]),
        (
            {"url": "file:///repo", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["hecompile[serve] @ git+file:///repo@abc"],
        ),
        ({}, ["PATH/TO/hecompile[serve]"]),
    ],
)
def test_the_command_installs_from_where_this_copy_came(monkeypatch, origin, arguments):
    installed = SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda name: installed)
    assert shlex.split(install_command("serve"))[1:] == ["-m", "pip", "install", *arguments]
