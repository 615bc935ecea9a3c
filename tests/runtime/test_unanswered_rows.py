"""A row that is bad, or that diverges, costs only itself. All under real encryption."""

from math import ceil, log2

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hecompile
from hecompile import Client, DivergenceError, InputError
from hecompile.runtime import isolation
from hecompile.runtime.formats.notes import NOTE
from tests.support import deployed
from tests.support.deployed import assert_right, rows
from tests.support.http import metric, serving


def by_files(program, x):
    client = program.client()
    request = hecompile.Request.from_bytes(client.encrypt(x).to_bytes())
    response = program.server(client.evaluation_key).run(request).to_bytes()
    return Client(client.program, client.secret_key).decrypt(
        hecompile.Response.from_bytes(response)
    )


def by_query(program, x, **options):
    with serving(program) as service:
        return hecompile.query(service.url, x, **options)


def simulated(program, x):
    return program.simulated(x).checked()


def only_lost(way, program, x, lost):
    with pytest.raises(DivergenceError) as raised:
        way(program, x)
    assert raised.value.rows == lost
    assert np.isnan(raised.value.outputs[lost]).all()
    assert_right(np.delete(raised.value.outputs, lost, 0), np.delete(x, lost, 0))
    return str(raised.value)


@pytest.mark.parametrize("way", [hecompile.Program.predict, simulated, by_files, by_query])
def test_a_bad_row_costs_only_itself_and_its_cause_is_named(way):
    x = deployed.chunks_of_rows(3)
    x[0, 1], x[2, 3], x[-1, 0] = np.nan, 70, -np.inf  # The last is alone in its chunk.
    message = only_lost(way, deployed.program(), x, [0, 2, len(x) - 1])
    assert "NaN or empty in row 0 " in message and "row 2 holds 70" in message
    assert "inside the model" not in message


@pytest.mark.parametrize("way", [hecompile.Program.predict, simulated, by_files, by_query])
def test_mostly_bad_rows_are_refused_whole(way):
    with pytest.raises(InputError, match="compiled range"):
        way(deployed.program(), rows(3) * [[1], [255], [255]])


def test_the_server_cannot_tell_whether_a_row_was_bad():
    client, good = deployed.program().client(), deployed.chunks_of_rows(3)
    bad = good.copy()
    bad[1] = np.nan

    def visible(request):
        return request.header, [
            {n: (a.dtype, a.shape) for n, a in b.items()} for b in request.blocks
        ]

    assert visible(client.encrypt(good)) == visible(client.encrypt(bad))
    # Each note is sealed afresh, so equal flags do not show as equal bytes.
    first, second = (next(iter(client.encrypt(good).blocks))[NOTE] for _ in range(2))
    assert np.mean(first[56:] == second[56:]) < 0.05


def test_each_owner_may_have_bad_rows_and_shows_the_key_holder_no_value():
    program = deployed.two_owners()
    holder = program.client()
    public = hecompile.PublicKey.from_bytes(holder.public_key.to_bytes())
    total = program.server_program.client_scheme.rows_per_chunk + 2
    age, pay = rows(total, 2), rows(total, 2, seed=1)
    age[1, 0], pay[-1, 1] = 4711, np.nan
    parts = [Client(holder.program, public).encrypt(part) for part in ({"age": age}, {"pay": pay})]

    with pytest.raises(DivergenceError) as raised:
        holder.decrypt(program.server(holder.evaluation_key).run(parts))
    assert raised.value.rows == [1, total - 1]
    _, of_age, of_pay = str(raised.value).splitlines()
    assert "'age'" in of_age and "row 1 " in of_age and "4711" not in of_age and "'pay'" in of_pay
    found, expected = (
        np.delete(v, [1, total - 1], 0) for v in (raised.value.outputs, (age + pay) * pay)
    )
    np.testing.assert_allclose(found, expected, atol=0.02)


@pytest.fixture
def voided():
    """A program, and a full chunk that row 5 overflows."""
    program = deployed.unguarded(deployed.program(batch_size=16))
    x = rows(program.server_program.client_scheme.rows_per_chunk)
    x[5] *= 3000
    return program, x


def test_predict_finds_the_row_that_voided_a_chunk_in_one_more_run(voided, monkeypatch):
    runs, run = [], hecompile.Server.run_lazily
    monkeypatch.setattr(hecompile.Server, "run_lazily", lambda *a: runs.append(1) or run(*a))
    assert "in row 5 " in only_lost(hecompile.Program.predict, *voided, [5])
    assert len(runs) == 2


def test_decrypt_does_not_blame_the_rows_that_shared_the_ciphertext(voided):
    with pytest.raises(DivergenceError, match="shared a ciphertext") as raised:
        by_files(*voided)
    assert len(raised.value.rows) > 1 and "inside the model" not in str(raised.value)


def test_query_asks_again_only_when_told_to(voided):
    program, x = voided
    with serving(program) as service:
        with pytest.raises(DivergenceError, match="--isolate"):
            hecompile.query(service.url, x)
        assert metric(service, "run_seconds_count") == 1
        only_lost(lambda _, x: hecompile.query(service.url, x, isolate=True), program, x, [5])
        assert metric(service, "run_seconds_count") <= 2 + log2(len(x)) + 2


@given(
    size=st.sampled_from([2, 16, 1024]),
    seed=st.integers(0, 99),
    culprits=st.integers(1, 12),
    voids=st.booleans(),
    foreseen=st.sampled_from([None, 0, 1, 99]),
)
def test_isolation_loses_only_the_culprits_in_few_runs(size, seed, culprits, voids, foreseen):
    x = np.arange(2.5 * size + 1)[:, None]
    guilty, runs = np.unique(np.random.default_rng(seed).choice(len(x), culprits)), []

    def run(chunk):
        runs.append(len(chunk["x"]))
        lost = np.isin(chunk["x"], guilty)
        lost = lost.any() if voids else lost | np.roll(lost, 1) | np.roll(lost, -1)
        return {"y": np.where(lost, np.nan, chunk["x"])}

    def simulate(chunk):
        return {"y": np.where(np.isin(chunk["x"], guilty[:foreseen]), np.nan, chunk["x"])}

    values = {
        "y": np.concatenate([run({"x": x[at : at + size]})["y"] for at in range(0, len(x), size)])
    }
    unclear = isolation.bystanders(values, np.zeros(len(x), bool), size)
    runs.clear()
    isolation.isolate(values, {"x": x}, unclear, size, run, None if foreseen is None else simulate)
    np.testing.assert_array_equal(values["y"], np.where(np.isin(x, guilty), np.nan, x))
    assert max(runs, default=0) <= size
    assert len(runs) <= (3 if foreseen == 99 else len(guilty) * (ceil(log2(size)) + 3) + 3)
