"""A virtual environment for each peer, made on first use from its requirement file.

    python -m benchmarks.peers.environments [PEER ...]    # set them up ahead of a run

They lie in `.venv-peers`, or in the folder that HECOMPILE_PEERS names.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

DRIVERS = Path(__file__).parent / "drivers"
_DEFAULT_FOLDER = Path(__file__).parents[2] / ".venv-peers"


@dataclass(frozen=True)
class Peer:
    key: str
    """Names its driver, its requirement file and its environment."""
    title: str
    without_dependencies: str = ""
    """A package whose declared dependencies are replaced by those in the requirement file."""
    python_version: str = "3.11"

    @property
    def driver(self):
        return DRIVERS / f"run_{self.key}.py"

    def python(self):
        """The interpreter of the peer's environment, which is made anew if its pins changed."""
        folder = Path(os.environ.get("HECOMPILE_PEERS", _DEFAULT_FOLDER)).resolve() / self.key
        python, stamp = folder / "bin/python", folder / "installed.txt"
        requirements = DRIVERS / f"{self.key}.txt"
        pins = [line for line in requirements.read_text().splitlines() if not line.startswith("#")]
        wanted = "\n".join([*pins, self.without_dependencies])
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Installing {self.title} in {folder}", flush=True)
            base = _python(self.python_version)
            subprocess.run([base, "-m", "venv", "--without-pip", folder], check=True)
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]
            subprocess.run([*pip, "--requirement", requirements], check=True)
            if self.without_dependencies:
                subprocess.run([*pip, "--no-deps", self.without_dependencies], check=True)
            stamp.write_text(wanted)
        return python


SEAL = Peer("seal", "SEAL")
ORION = Peer("orion", "Orion", "orion-fhe==1.0.2")
HELAYERS = Peer("pyhelayers", "HElayers")
TENSEAL = Peer("tenseal", "TenSEAL")
CONCRETE_ML = Peer("concrete_ml", "Concrete ML", "concrete-ml==1.9.0")
PEERS = {peer.key: peer for peer in (SEAL, ORION, HELAYERS, TENSEAL, CONCRETE_ML)}


def _python(version):
    is_ours = sys.version.startswith(f"{version}.")
    python = sys.executable if is_ours else shutil.which(f"python{version}")
    if python is None:
        raise SystemExit(f"the peer is pinned for Python {version}; put python{version} on PATH")
    return python


if __name__ == "__main__":
    for key in sys.argv[1:] or PEERS:
        PEERS[key].python()
