"""Every command, option and Python name of the first release's reference still works."""

import dataclasses
import inspect
import json
import threading
from operator import attrgetter

import onnx
import typer

import hecompile
from hecompile import cli
from tests.support import deployed
from tests.support.deployed import assert_right, rows
from tests.support.http import until

OPTIONS = {
    "compile": "-o --calibration --input-range --batch-size --tolerance --task --backend "
    "--quantize --security --public-key --memory --json",
    "predict": "-o --simulate --device --threads --divide-by --json",
    "keygen": "-o --public-key --json",
    "encrypt": "-o --key --input --divide-by --json",
    "run": "-o --key --cluster --device --threads --json",
    "decrypt": "-o --key --json",
    "serve": "--host --port --device --threads --token --certificate --private-key --workers "
    "--max-queue --max-keys --max-body",
    "query": "-o --keys --token --ca-certificate --allow-http --timeout --divide-by --json",
    "inspect": "--json",
}
PARAMETERS = {
    "Program.predict": "rows device threads",
    "Program.simulate": "rows",
    "Program.save": "folder",
    "Program.server": "evaluation_key device threads cluster",
    "Client.load": "path key",
    "Client.save_keys": "folder public",
    "Client.encrypt": "rows",
    "Client.encrypt_lazily": "rows",
    "Client.decrypt": "response",
    "Server.load": "path evaluation_key device threads cluster",
    "Server.run": "request",
    "Server.run_lazily": "request final",
    "load": "folder",
    "serve": "program",
    "Service": "program",
    "query": "url rows keys",
    "Connection": "url keys",
}
ERRORS = "Model Accuracy Option Input Divergence File Resource Service"


def test_the_commands_keep_their_options():
    commands = typer.main.get_command(cli.app).commands
    for name, options in OPTIONS.items():
        assert set(options.split()) <= {o for p in commands[name].params for o in p.opts}, name


def test_the_functions_keep_their_parameters_in_order():
    for path, names in PARAMETERS.items():
        signature = inspect.signature(attrgetter(path)(hecompile))
        found = [name for name in signature.parameters if name != "self"]
        assert found[: len(names.split())] == names.split(), path
    for name in ERRORS.split():
        assert issubclass(getattr(hecompile, f"{name}Error"), hecompile.Error)


def test_the_python_names_work_together(tmp_path):
    onnx.save(deployed.square_network(), tmp_path / "model.onnx")
    hecompile.compile(
        tmp_path / "model.onnx",
        calibration=rows(200),
        input_range=(-1, 1),
        batch_size=4,
        tolerance=0.01,
        task="regression",
        backend="auto",
        quantize="none",
        security=128,
        public_key=True,
        memory_bytes=2 * 10**9,
    ).save(tmp_path)
    program, x = hecompile.load(tmp_path), rows(3)
    assert json.loads(json.dumps(dataclasses.asdict(program.report)))["batch_size"] == 4
    assert_right(program.predict(x, "cpu", 1), x)
    assert_right(program.simulate(x), x)

    client = program.client()
    client.save_keys(tmp_path / "keys", public=True)
    server = program.server(client.evaluation_key, "cpu", 1, None)
    request = client.encrypt(x)
    for file in [
        request,
        server.run(request),
        client.secret_key,
        client.public_key,
        client.evaluation_key,
    ]:
        kind = getattr(hecompile, type(file).__name__)
        file.save(tmp_path / kind.__name__)
        assert kind.load(tmp_path / kind.__name__).to_bytes() == file.to_bytes()
        assert kind.from_bytes(file.to_bytes()).nbytes == len(file.to_bytes())

    server = hecompile.Server.load(tmp_path / "server.hec", tmp_path / "EvaluationKey")
    for key in ("keys", "SecretKey", "PublicKey"):
        lazy = hecompile.Client.load(tmp_path / "client.hec", tmp_path / key).encrypt_lazily(x)
        assert_right(client.decrypt(server.run_lazily([lazy], final=True)), x)
    assert_right(client.decrypt(tmp_path / "Response"), x)

    with hecompile.Service(program, port=0) as service:
        assert_right(hecompile.query(service.url, x), x)
        with hecompile.Connection(service.url, keys=tmp_path / "keys") as connection:
            assert_right(connection.predict(x), x)


def test_serve_runs_in_the_foreground_until_it_is_stopped(monkeypatch):
    services, run = [], hecompile.Service.run
    monkeypatch.setattr(hecompile.Service, "run", lambda self: services.append(self) or run(self))
    thread = threading.Thread(target=hecompile.serve, args=[deployed.program()], kwargs={"port": 0})
    thread.start()
    try:
        until(lambda: services)
        assert_right(hecompile.query(services[0].url, rows(1)), rows(1))
    finally:
        services[0].stop()
        thread.join()
