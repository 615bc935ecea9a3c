"""Write the stored files again, after raising the format version.

python -m tests.runtime.stored.regenerate
"""

from pathlib import Path

import numpy as np

import hecompile
from tests.support.frontend import model

FOLDER = Path(__file__).parent
ROWS = np.array([[0.5], [-0.25]], np.float32)


def main():
    """The program computes 3 x^2 + 1. Its secret key protects nothing."""
    text = "(float[n,1] x) => (float[n,1] y) { s = Mul(x, x) t = Mul(s, a) y = Add(t, b) }"
    source = model(text, a=np.float32(3), b=np.float32(1))
    program = hecompile.compile(source, input_range=(-1, 1), batch_size=2, public_key=True)
    for pattern in ("*.hec", "*.key", "*.enc"):
        for path in FOLDER.glob(pattern):
            path.unlink()
    program.save(FOLDER)
    (FOLDER / "report.html").unlink()
    client = program.client()
    client.save_keys(FOLDER, public=True)
    client.encrypt(ROWS).save(FOLDER / "request.enc")
    program.server(client.evaluation_key).run(FOLDER / "request.enc").save(FOLDER / "response.enc")


if __name__ == "__main__":
    main()
