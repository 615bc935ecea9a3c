"""Optional packages, and how to get them."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hecompile.errors import ResourceError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turn a failed import of an extra's package into an error that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ResourceError(
            f"this needs the package {error.name!r}, from hecompile's extra {extra!r}; install it "
            f"with: {install_command(extra)}"
        ) from error
    except ImportError as error:
        raise ResourceError(
            f"a package of hecompile's extra {extra!r} cannot be imported ({error}); install the "
            f"versions that fit with: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """The pip command for an extra, from the folder, wheel or repository that pip recorded."""
    from importlib import metadata
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    arguments = [f"PATH/TO/hecompile[{extra}]"]
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = json.loads(metadata.distribution("hecompile").read_text("direct_url.json") or "{}")
        url = origin["url"]
        if "vcs_info" in origin:
            arguments = [f"hecompile[{extra}] @ git+{url}@{origin['vcs_info']['commit_id']}"]
        elif url.startswith("file:"):
            editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
            arguments = [*editable, f"{url2pathname(urlsplit(url).path)}[{extra}]"]
        else:
            arguments = [f"hecompile[{extra}] @ {url}"]
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
