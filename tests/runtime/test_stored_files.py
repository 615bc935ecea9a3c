"""Files that earlier releases wrote must still open, run and decrypt.

If a change breaks these, it changes the format, and needs a migration. Never write them again.
"""

import shutil

import numpy as np
import pytest

import hecompile
from hecompile.runtime.formats.description import describe
from tests.runtime.stored import write
from tests.support.http import serving
from tests.support.tfhe import needs_concrete

STORED = [
    pytest.param(
        folder,
        id=f"{folder.parent.name}-{folder.name}",
        marks=[needs_concrete, pytest.mark.slow] if "tfhe" in folder.name else [],
    )
    for folder in sorted(write.FOLDER.glob("[1-9]*/*"))
]
FIRST, NETWORK = write.FOLDER / "1/network", write.CASES["network"]


@pytest.mark.parametrize("folder", STORED)
def test_stored_files_open_run_and_decrypt(folder):
    case = write.CASES[folder.name]
    rows = np.float32(case.rows)
    for path in folder.iterdir():
        assert describe(path)["format_version"] == int(folder.parent.name)

    client = hecompile.Client.load(folder / "client.hec", folder)
    server = hecompile.Server.load(folder / "server.hec", client.evaluation_key)
    requests = [folder / "request.enc", client.encrypt(rows)]
    if (folder / "public.key").exists():
        owner = hecompile.Client.load(folder / "client.hec", folder / "public.key")
        requests.append(owner.encrypt(rows))
    answers = [client.decrypt(r) for r in [folder / "response.enc", *map(server.run, requests)]]
    program = hecompile.load(folder)
    for answer in [*answers, program.simulate(rows)]:
        np.testing.assert_allclose(answer, case.function(rows), atol=case.error)
    assert program.report.backend == case.options.get("backend", "ckks")
    assert list(program.server_program.server_scheme.listing())


def test_a_first_version_program_is_served_saved_again_and_sets_bad_rows_aside(tmp_path):
    rows = np.float32([[0.5], [np.nan], [-0.25]])
    shutil.copytree(FIRST, tmp_path / "keys")
    hecompile.load(FIRST).save(tmp_path / "again")
    with serving(tmp_path / "again") as service, pytest.raises(hecompile.DivergenceError) as raised:
        hecompile.query(service.url, rows, tmp_path / "keys")
    np.testing.assert_allclose(raised.value.outputs, NETWORK.function(rows), atol=NETWORK.error)
    assert len(list(tmp_path.rglob("secret.key"))) == 1

    client = hecompile.Client.load(FIRST / "client.hec", FIRST)
    server = hecompile.Server.load(FIRST / "server.hec", FIRST / "evaluation.key")
    assert client.results(server.run(client.encrypt(rows))).diverged.tolist() == [0, 1, 0]
    with pytest.raises(hecompile.InputError, match="new public key"):
        hecompile.Client.load(FIRST / "client.hec", FIRST / "public.key").encrypt(rows)


def test_the_files_of_released_versions_stay_as_they_are():
    for version, digest in write.RELEASED.items():
        assert write.digest(write.FOLDER / str(version)) == digest
        with pytest.raises(SystemExit, match="released"):
            write.main(version)
