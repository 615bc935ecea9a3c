"""Run the benchmarks, and rewrite their tables in docs/performance.md."""

import argparse
from pathlib import Path

from benchmarks import commands, deep, estimates, families, peak, peers

SECTIONS = {
    "peers": peers.run,
    "peak": peak.run,
    "families": families.run,
    "commands": commands.run,
    "estimates": estimates.run,
    "bootstrap": deep.bootstrap,
    "deep": deep.models,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument(
        "--peers", type=Path, help="a folder with a virtual environment for each peer"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    for section in arguments.sections or SECTIONS:
        SECTIONS[section](arguments)
