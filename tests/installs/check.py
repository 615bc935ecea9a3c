"""Install the wheel in the ways that pyproject.toml promises, and try each installation.

    python tests/installs/check.py [NAME ...]

`lowest` has the lowest declared version of every dependency on the oldest Python. `base` and each
extra stand alone, with the newest versions, on the newest Python that they support. It needs uv,
which finds or fetches those Pythons.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [extra for extra in PROJECT["optional-dependencies"] if extra != "dev"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
NEWEST_PYTHON, NEWEST_WITH_CONCRETE = "3.13", "3.12"
OPERATOR_TESTS = ["tests/frontend/test_operators.py", "tests/frontend/trees/test_operators.py"]
"""These compare with onnxruntime, so they show whether its lowest version will do."""


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(list(map(str, command)), cwd=folder, env=environment, check=True)


def check(name, wheel, folder):
    def uv(*arguments):
        run(sys.executable, "-m", "uv", "--quiet", *arguments, folder=folder)

    def install(*arguments):
        # Concrete declares torch, which is gigabytes, and which hecompile never imports.
        (folder / "excluded.txt").write_text("torch\n")
        uv("pip", "install", "--python", python, "--excludes", "excluded.txt", *arguments)

    python = folder / "venv/bin/python"
    versions = {"lowest": OLDEST_PYTHON, "tfhe": NEWEST_WITH_CONCRETE}
    uv("venv", "--python", versions.get(name, NEWEST_PYTHON), "venv")
    extras = {"lowest": EXTRAS, "base": []}.get(name, [name])
    if name == "lowest":
        declared = ["-r", ROOT / "pyproject.toml", *(f"--extra={extra}" for extra in extras)]
        install("--resolution", "lowest-direct", "--only-binary", ":all:", *declared)
        install("--no-deps", wheel)
        install("pytest", "hypothesis")
    else:
        install(f"hecompile[{','.join(extras)}] @ {wheel.as_uri()}")
    run(python, HERE / "try_out.py", *extras, folder=folder)
    if name == "base":
        run(python, ROOT / "examples/cryptonets/demo.py", folder=folder)
    if name == "lowest":
        run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *OPERATOR_TESTS, folder=ROOT)


def main(names):
    failed = []
    with tempfile.TemporaryDirectory() as built:
        run(sys.executable, "-m", "uv", "--quiet", "build", "--wheel", "-o", built, folder=ROOT)
        (wheel,) = Path(built).glob("*.whl")
        for name in names:
            print(f"== {name}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                try:
                    check(name, wheel, Path(folder))
                except subprocess.CalledProcessError:
                    failed.append(name)
    print(f"failed: {', '.join(failed)}" if failed else f"all {len(names)} installations work")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["lowest", "base", *EXTRAS]))
