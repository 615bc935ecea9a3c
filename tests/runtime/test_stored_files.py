"""Files that an earlier build wrote must still work.

If a change breaks these, it changes the format: raise its version, and run stored/regenerate.py.
"""

import numpy as np

import hecompile
from tests.runtime.stored.regenerate import FOLDER, ROWS


def test_a_stored_file_of_each_kind_still_works():
    client = hecompile.Client.load(FOLDER / "client.hec", FOLDER / "secret.key")
    owner = hecompile.Client.load(FOLDER / "client.hec", FOLDER / "public.key")
    server = hecompile.Server.load(FOLDER / "server.hec", FOLDER / "evaluation.key")
    requests = [FOLDER / "request.enc", client.encrypt(ROWS), owner.encrypt(ROWS)]
    for response in [FOLDER / "response.enc", *map(server.run, requests)]:
        np.testing.assert_allclose(client.decrypt(response), 3 * ROWS**2 + 1, atol=0.01)
    assert hecompile.load(FOLDER).report.backend == "ckks"
