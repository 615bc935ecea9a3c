"""Program, Client and Server, under real encryption."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hecompile
from hecompile import Client, FileError, InputError, Request, Response, Server
from hecompile.runtime import client as client_module
from hecompile.runtime.formats.program_files import ClientProgram, ServerProgram
from hecompile.runtime.formats.stored_file import Header
from tests.support import deployed
from tests.support.deployed import assert_right, rows


@pytest.fixture(scope="module")
def program():
    return deployed.program()


@pytest.fixture(scope="module")
def client(program):
    return program.client()


@pytest.fixture(scope="module")
def server(program, client):
    return program.server(client.evaluation_key)


@pytest.fixture(scope="module")
def files():
    program = deployed.two_owners()
    client = program.client()
    request = client.encrypt({"age": rows(2, 2), "pay": rows(2, 2)})
    response = program.server(client.evaluation_key).run(request)
    keys = client.secret_key, client.public_key, client.evaluation_key
    return {p.kind: p for p in (program.server_program, client.program, *keys, request, response)}


KINDS = [
    "server program",
    "client program",
    "secret key",
    "public key",
    "evaluation key",
    "request",
    "response",
]


def test_each_party_works_from_its_own_files(program, tmp_path):
    program.save(tmp_path)
    Client.load(tmp_path / "client.hec").save_keys(tmp_path / "keys")
    x = deployed.chunks_of_rows(3)

    client = Client.load(tmp_path / "client.hec", tmp_path / "keys/secret.key")
    client.encrypt_lazily(x).save(tmp_path / "request")
    server = Server.load(tmp_path / "server.hec", tmp_path / "keys/evaluation.key")
    server.run_lazily(tmp_path / "request").save(tmp_path / "response")
    assert_right(client.decrypt(tmp_path / "response"), x)

    loaded = hecompile.load(tmp_path)
    assert (loaded.report, loaded.html) == (program.report, program.html)
    assert_right(loaded.predict(x), x)
    assert_right(loaded.simulate(x), x)


def test_the_client_file_holds_no_weights():
    """Moving the weights about changes the server's file, and of the client's only its id."""
    shuffled = onnx.ModelProto()
    shuffled.CopyFrom(deployed.square_network())
    weights = onnx.numpy_helper.to_array(shuffled.graph.initializer[0])
    shuffled.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(-weights, "a"))
    samples = np.concatenate([rows(50), -rows(50)])
    halves = [
        hecompile.compile(model, calibration=samples, input_range=(-1, 1)).server_program
        for model in (deployed.square_network(), shuffled)
    ]
    assert halves[0].header.program != halves[1].header.program

    numbers = [a.ravel() for b in halves[0].client_program.blocks for a in b.values()]
    numbers = np.concatenate([a for a in numbers if a.dtype.kind == "f"])
    assert len(np.unique(numbers)) < 30
    for initializer in deployed.square_network().graph.initializer:
        values = onnx.numpy_helper.to_array(initializer).ravel()
        assert not np.isclose(numbers[:, None], values, rtol=1e-6, atol=0).any()
        assert values[0].tobytes() not in halves[0].client_program.to_bytes()


def test_a_server_takes_requests_from_several_threads(client, server):
    batches = [rows(2, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        responses = pool.map(server.run, map(client.encrypt, batches))
    for x, response in zip(batches, responses, strict=True):
        assert_right(client.decrypt(response), x)


@pytest.mark.parametrize("kind", KINDS)
def test_saving_or_sending_twice_gives_the_same_bytes(files, kind, tmp_path):
    file = files[kind]
    file.save(tmp_path / "first")
    type(file).load(tmp_path / "first").save(tmp_path / "second")
    data = (tmp_path / "first").read_bytes()
    assert data == (tmp_path / "second").read_bytes() == b"".join(file.packets(1000))
    assert file.nbytes == len(data)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_a_mutated_file_is_refused(files, kind, data):
    content = files[kind].to_bytes()
    start = data.draw(st.integers(0, 400) | st.integers(0, len(content)))
    stop = start + data.draw(st.sampled_from([0, 1, 8, 64, len(content)]))
    mutated = content[:start] + data.draw(st.binary(max_size=8)) + content[stop:]
    if mutated != content:
        with pytest.raises(FileError):
            type(files[kind]).from_bytes(mutated)


@pytest.mark.parametrize("kind", KINDS[2:])
@given(data=st.data())
def test_malformed_arrays_behind_a_right_checksum_raise_only_our_errors(files, kind, data):
    blocks = [dict(block) for block in files[kind].blocks]
    block = data.draw(st.sampled_from(blocks))
    name = data.draw(st.sampled_from(sorted(block)))
    array = block.pop(name)
    wrong = [{}, {"other": array}, {name: array.ravel()[1:]}, {name: np.zeros(())}]
    block.update(data.draw(st.sampled_from(wrong)))
    used = files | {kind: type(files[kind])(files[kind].header, blocks)}
    with pytest.raises(FileError):
        Client(used["client program"], used["public key"]).encrypt({"age": rows(2, 2)})
        Server(used["server program"], used["evaluation key"]).run(used["request"])
        Client(used["client program"], used["secret key"]).decrypt(used["response"])


def test_files_of_another_key_program_or_kind_are_refused(program, client, server, files):
    stranger = program.client()
    response = server.run(client.encrypt(rows(1)))
    for action, message in [
        (lambda: stranger.decrypt(response), "another key"),
        (lambda: server.run(stranger.encrypt(rows(1))), "another key"),
        (lambda: server.run(files["request"]), "another program"),
        (lambda: client.decrypt(files["response"]), "another program"),
        (lambda: program.server(files["evaluation key"]), "another program"),
        (lambda: Client(client.program, files["secret key"]), "another program"),
        (lambda: program.server(client.secret_key), "not a secret key"),
        (lambda: server.run(rows(1)), "not ndarray"),
        (lambda: Request.from_bytes(response.to_bytes()), "is a response"),
        (lambda: ServerProgram.from_bytes(client.program.to_bytes()), "is a client program"),
        (
            lambda: ClientProgram.from_bytes(program.server_program.to_bytes()),
            "is a server program",
        ),
    ]:
        with pytest.raises(FileError, match=message):
            action()


def altered(program, change):
    """The program's client.hec with its parameters changed, under the same id."""
    file = program.server_program.client_program
    blocks = list(file.blocks)
    parameters = json.loads(blocks[2]["json"].tobytes())
    change(parameters)
    blocks[2] = {"json": np.frombuffer(json.dumps(parameters).encode(), np.uint8)}
    return ClientProgram.from_bytes(ClientProgram(file.header, blocks).to_bytes())


def test_an_altered_client_file_cannot_use_an_existing_key(program, client):
    def halve_a_scale(parameters):
        next(iter(parameters["inputs"].values()))["scale"] /= 2

    with pytest.raises(FileError, match="altered"):
        Client(altered(program, halve_a_scale), client.secret_key)

    # Nor does it help to forge the id as well, or to pass for a file that has none to check.
    forged = altered(program, lambda parameters: parameters["keys"].pop())
    for header in [replace(forged.header, circuit=""), Header(forged.kind, "0" * 32)]:
        with pytest.raises(FileError, match=r"altered|another program"):
            Client(ClientProgram(header, forged.blocks), client.secret_key)


def test_keys_outlive_a_retraining_that_keeps_the_parameters(program, client, tmp_path):
    client.save_keys(tmp_path / "keys")
    retrained = onnx.ModelProto()
    retrained.CopyFrom(deployed.square_network())
    weights = onnx.numpy_helper.to_array(retrained.graph.initializer[2])
    retrained.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(-weights, "c"))
    retrained = hecompile.compile(retrained, batch_size=4, parameters_from=program)
    retrained.save(tmp_path)
    moved = Client.load(tmp_path / "client.hec", tmp_path / "keys")
    server = retrained.server(tmp_path / "keys/evaluation.key")
    assert_right(-moved.decrypt(server.run(moved.encrypt(rows(2)))), rows(2))
    with pytest.raises(FileError, match="another program"):
        server.run(client.encrypt(rows(2)))


def test_a_wrong_key_under_the_right_id_gives_no_answer(program, client, server):
    response, stranger = server.run(client.encrypt(rows(1))), program.client()
    relabelled = Response(
        replace(response.header, key=stranger.secret_key.header.key), response.blocks
    )
    with pytest.raises(hecompile.Error):
        stranger.decrypt(relabelled)


def test_a_response_is_bound_to_its_rows(client, server):
    response = server.run(client.encrypt(deployed.chunks_of_rows(2)))
    with pytest.raises(FileError, match="blocks that its header declares"):
        Response.from_bytes(Response(response.header, response.blocks[:1]).to_bytes())
    with pytest.raises(FileError, match="chunks"):
        client.decrypt(Response(replace(response.header, rows_per_chunk=10**9), response.blocks))


def test_a_lazy_request_cannot_be_used_twice(client, tmp_path):
    request = client.encrypt_lazily(rows(1))
    request.save(tmp_path / "a")
    with pytest.raises(hecompile.OptionError, match="used up"):
        request.save(tmp_path / "b")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_the_secret_key_is_private_and_never_overwritten(program, client, tmp_path):
    client.save_keys(tmp_path)
    secret = tmp_path / "secret.key"
    (tmp_path / "link").symlink_to(secret)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600

    request = client.encrypt(rows(1))
    for action in [
        lambda: program.client().save_keys(tmp_path),
        lambda: request.save(secret),
        lambda: request.save(tmp_path / "link"),
        lambda: request.save(tmp_path / "evaluation.key"),
    ]:
        with pytest.raises(FileError):
            action()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_large_evaluation_key_lives_on_disk(program, monkeypatch):
    monkeypatch.setattr(client_module, "_KEY_BYTES_IN_MEMORY", 0)
    client = program.client()
    assert not isinstance(client.evaluation_key.blocks, list)
    response = program.server(client.evaluation_key).run(client.encrypt(rows(2)))
    assert_right(client.decrypt(response), rows(2))


def test_overflow_is_caught_and_costs_no_other_chunk():
    program, x = deployed.unguarded(deployed.program()), deployed.chunks_of_rows(2)
    x[-1] *= 300
    with pytest.raises(hecompile.DivergenceError, match=f"row {len(x) - 1} ") as raised:
        program.predict(x)
    assert raised.value.rows == [len(x) - 1]
    for outputs in (raised.value.outputs, program.simulate(x)):
        assert np.isnan(outputs[-1]).all()
        assert_right(outputs[:-1], x[:-1])


def test_each_input_may_come_from_another_holder_of_the_public_key():
    program = deployed.two_owners()
    client = program.client()
    server, owner = program.server(client.evaluation_key), Client(client.program, client.public_key)
    count = program.server_program.client_scheme.rows_per_chunk + 1
    age, pay = rows(count, 2), rows(count, 2, seed=1)
    ages, pays = owner.encrypt({"age": age}), client.encrypt({"pay": pay})

    response = server.run([pays, ages])
    np.testing.assert_allclose(client.decrypt(response), (age + pay) * pay, atol=5e-3)
    with pytest.raises(FileError, match="only encrypts"):
        owner.decrypt(response)
    for requests, message in [
        (ages, r"no request holds the inputs \['pay'\]"),
        ([ages, ages, pays], "several requests hold"),
        ([ages, client.encrypt({"pay": pay[:1]})], "same rows"),
    ]:
        with pytest.raises(InputError, match=message):
            server.run(requests)


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"threads": 0}, {"threads": 1.5}])
def test_senseless_options_are_refused(program, options):
    with pytest.raises(hecompile.OptionError):
        program.predict(rows(1), **options)
