import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import typer
from rich.text import Text

import hecompile
from hecompile import cli
from hecompile.cli.options import parse_size
from hecompile.cli.signals import termination_signals
from tests.support import deployed
from tests.support.deployed import COMMAND, assert_right, rows


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds a program, keys, rows and a request."""
    monkeypatch.chdir(tmp_path)
    deployed.program().save("p")
    client = deployed.program().client()
    client.save_keys("keys")
    client.encrypt(rows(3)).save("request.enc")
    np.save("x.npy", rows(3))

    def run(line):
        status = cli.run(line.split())
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


def test_four_processes_that_share_only_files_and_never_import_onnx(tmp_path):
    owner, client, server = (tmp_path / name for name in ("owner", "client", "server"))
    deployed.program().save(owner)
    for party in (client, server):
        party.mkdir()
        shutil.copy(owner / f"{party.name}.hec", party)
    np.savetxt(client / "x.csv", rows(3), delimiter=";")

    def step(folder, line):
        command = [sys.executable, "-X", "importtime", "-m", "hecompile", *line.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        imported = {text.split("|")[-1].strip() for text in done.stderr.splitlines()}
        assert "numpy" in imported
        assert not imported & {"onnx", "onnxruntime", "networkx", "hecompile.compiler"}

    step(client, "keygen client.hec -o keys")
    step(client, "encrypt client.hec x.csv --key keys/secret.key -o request.enc")
    shutil.copy(client / "keys/evaluation.key", server)
    shutil.copy(client / "request.enc", server)
    step(server, "run server.hec request.enc --key evaluation.key -o response.enc")
    shutil.copy(server / "response.enc", client)
    step(client, "decrypt client.hec response.enc --key keys/secret.key -o y.npy")
    assert_right(np.load(client / "y.npy"), rows(3))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "hecompile", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in done.stdout and "numpy" not in done.stderr


def test_a_model_alone_compiles_and_predicts(run, tmp_path):
    onnx.save(deployed.square_network(), "net.onnx")
    assert "net.fhe" in run("net.onnx").out
    files = {path.name for path in (tmp_path / "net.fhe").iterdir()}
    assert files == {"client.hec", "server.hec", "report.html"}
    for flag in ("", "--simulate"):
        printed = json.loads(run(f"predict net.fhe x.npy --json {flag}").out)
        assert_right(np.array(printed["outputs"]["y"]), rows(3))
    table = run("predict net.fhe x.npy").out.splitlines()
    assert_right(np.loadtxt(table, delimiter=",", skiprows=1), rows(3))


def test_a_terminal_gets_a_table(run, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    header, *lines = Text.from_ansi(run("predict p x.npy").out).plain.splitlines()
    assert header.split() == ["row", "0", "1", "2"]
    assert_right(np.loadtxt(lines)[:, 1:], rows(3))


def test_compile_options_reach_the_program(run):
    onnx.save(deployed.square_network(), "net.onnx")
    options = "--input-range -2 3 --security 192 --batch-size 8 --public-key --memory 2GB"
    report = json.loads(run(f"--json {options} -o out net.onnx --task regression").out)
    assert (report["security_bits"], report["batch_size"], report["task"]) == (192, 8, "regression")
    facts = json.loads(run("inspect out/client.hec --json").out)
    assert facts["public_key"] and facts["inputs"][0]["range"] == pytest.approx([-2, 3], rel=0.2)


def test_several_owners(run):
    deployed.two_owners().save("two")
    np.save("age.npy", age := rows(2, 2))
    np.savez("pay.npz", pay=(pay := rows(2, 2, seed=1)))
    for line in [
        "keygen two/client.hec -o k --public-key",
        "encrypt two/client.hec age.npy --input age --key k/public.key -o age.enc",
        "encrypt two/client.hec pay.npz --key k/public.key -o pay.enc",
        "run two/server.hec age.enc pay.enc --key k/evaluation.key -o y.enc",
        "decrypt two/client.hec y.enc --key k/secret.key -o y.npy",
    ]:
        assert run(line).status == 0
    np.testing.assert_allclose(np.load("y.npy"), (age + pay) * pay, atol=5e-3)


def test_diverged_rows_are_written_as_nan_and_exit_with_3(run):
    deployed.unguarded(deployed.program()).save("open")
    x = deployed.chunks_of_rows(2)
    x[-1] *= 300
    np.save("x.npy", x)
    done = run("predict open x.npy -o y.npy --json")
    assert done.status == 3 and f"row {len(x) - 1} " in done.err
    assert json.loads(done.out)["diverged_rows"] == [len(x) - 1]
    assert np.isnan(np.load("y.npy")[-1]).all()
    assert_right(np.load("y.npy")[:-1], x[:-1])


def test_a_bad_row_is_named_and_the_others_are_written(run):
    x = rows(5)
    x[1, 2], x[3, 0] = np.nan, 255
    np.save("x.npy", x)
    done = run("encrypt p/client.hec x.npy --key keys/secret.key -o bad.enc --json")
    assert (done.status, json.loads(done.out)["rejected_rows"]) == (0, [1, 3])
    assert "row 3 holds 255" in done.err
    assert run("run p/server.hec bad.enc --key keys/evaluation.key -o y.enc").status == 0
    for line in [
        "predict p x.npy",
        "predict p x.npy --simulate",
        "decrypt p/client.hec y.enc --key keys/secret.key",
    ]:
        done = run(f"{line} -o y.npy")
        assert done.status == 3 and "NaN or empty in row 1 " in done.err and "255" in done.err
        assert np.isnan(np.load("y.npy")[1::2]).all()
        assert_right(np.load("y.npy")[::2], x[::2])


def test_inspect_names_every_kind(run):
    for path, kind in [
        ("p", "server program"),
        ("p/client.hec", "client program"),
        ("keys/secret.key", "secret key"),
        ("keys/evaluation.key", "evaluation key"),
        ("request.enc", "request"),
    ]:
        assert kind in run(f"inspect {path}").out
        assert json.loads(run(f"inspect {path} --json").out)["kind"] == kind


def test_each_mistake_gets_one_message_and_leaves_no_output(run, tmp_path):
    request = (tmp_path / "request.enc").read_bytes()
    (tmp_path / "cut.enc").write_bytes(request[:-100])
    (tmp_path / "flipped.enc").write_bytes(
        request[:999] + bytes([request[999] ^ 1]) + request[1000:]
    )
    (tmp_path / "newer.enc").write_bytes(request[:4] + b"\x63" + request[5:])
    (tmp_path / "huge.enc").write_bytes(request[:23] + b"\1" + request[24:])
    (tmp_path / "text.onnx").write_text("hello")
    np.save("wide.npy", rows(3, 7))
    np.save("nan.npy", rows(3) * [[1], [np.nan], [np.nan]])
    np.save("far.npy", rows(3) * 255)
    deployed.two_owners().save("other")
    deployed.program().client().save_keys("strange")
    before = sorted(tmp_path.rglob("*"))

    serve = "run p/server.hec {} --key {} -o out.enc".format
    key = "keys/evaluation.key"
    for line, status, message in [
        ("absent.onnx", 1, "absent.onnx"),
        ("text.onnx", 1, "ONNX"),
        ("predict absent x.npy", 1, "No such file"),
        ("predict p absent.npy", 1, "No such file"),
        ("predict p wide.npy -o y.npy", 1, "takes (rows, 6)"),
        ("predict p nan.npy -o y.npy", 1, "NaN or empty in rows 1-2 "),
        ("predict p far.npy -o y.npy", 1, "compiled range in rows 0-2 "),
        ("predict p x.npy -o x.npy", 2, "also an input"),
        ("predict p x.npy -o y.txt", 2, "must end with"),
        ("predict p x.npy -o absent/y.npy", 1, "folder is missing"),
        ("predict p \x1b[2J.npy", 1, "\\x1b[2J"),
        ("keygen p/client.hec -o keys", 1, "never overwritten"),
        ("keygen p/client.hec -o new --public-key", 2, "public"),
        ("encrypt p/client.hec x.npy --key keys/secret.key -o keys/secret.key", 1, "never"),
        ("encrypt p/client.hec x.npy --key keys/secret.key -o out.enc --input z", 2, "no input"),
        (serve("request.enc", "strange/evaluation.key"), 1, "another key"),
        (serve("request.enc", "keys/secret.key"), 1, "must stay with the client"),
        (serve("request.enc", key).replace("p/", "other/"), 1, "another program"),
        (serve("cut.enc", key), 1, "cut short"),
        (serve("flipped.enc", key), 1, "checksum"),
        (serve("newer.enc", key), 1, "upgrade"),
        (serve("huge.enc", key), 1, "limit"),
        (serve("x.npy", key), 1, "not a hecompile file"),
        ("decrypt p/client.hec request.enc --key keys/secret.key", 1, "a response is needed"),
    ]:
        done = run(line)
        assert (done.status, done.out) == (status, ""), line
        assert done.err.count("error:") == 1 and message in done.err, done.err
        assert "unexpected" not in done.err
        assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("line", ["predcit p x.npy", "predict p", "m.onnx --security 80"])
def test_wrong_usage_exits_with_2(line):
    assert cli.run(line.split()) == 2


@pytest.mark.parametrize(
    "line",
    [
        "keygen p/client.hec -o new",
        "encrypt p/client.hec x.npy --key keys/secret.key -o request.enc",
    ],
)
def test_a_disk_that_fills_up_leaves_everything_as_it_was(run, tmp_path, line):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    before = contents()
    done = subprocess.run(
        [*COMMAND, *line.split()], preexec_fn=limit, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("error: cannot write")
    assert contents() == before


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_no_part_file(run, tmp_path, number):
    np.save("long.npy", deployed.chunks_of_rows(2000))
    before = sorted(tmp_path.iterdir())
    line = "encrypt p/client.hec long.npy --key keys/secret.key -o long.enc"
    heeding = partial(signal.signal, number, signal.SIG_DFL)
    with subprocess.Popen([*COMMAND, *line.split()], preexec_fn=heeding) as command:
        while command.poll() is None and not any(p.stat().st_size for p in tmp_path.glob("*.part")):
            time.sleep(0.005)
        command.send_signal(number)
    assert command.returncode == 128 + number
    assert sorted(tmp_path.iterdir()) == before


def test_a_signal_that_arrives_in_a_callback_is_not_lost():
    script = """
import ctypes, signal, time
from hecompile.cli.signals import unwind_on_signals
unwind_on_signals()
ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGTERM))()
time.sleep(20)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGTERM, b"")


def test_nohup_is_respected():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert termination_signals() == [signal.SIGTERM]
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_inspect_prints_the_circuit(run):
    listing = list(deployed.program().server_program.server_scheme.listing())
    assert run("inspect p --circuit").out.splitlines() == listing and len(listing) > 3
    assert json.loads(run("inspect p/server.hec --circuit --json").out) == {"circuit": listing}
    assert "server program is needed" in run("inspect p/client.hec --circuit").err


def test_a_fault_of_our_own_shows_no_traceback(run, monkeypatch):
    monkeypatch.setattr(hecompile.Program, "predicted", lambda *_, **__: 1 / 0)
    done = run("predict p x.npy")
    assert done.status == 1 and done.err.startswith("error: unexpected ZeroDivisionError")


def test_sizes():
    assert list(map(parse_size, ["12", "1.5GB", "16g", "2 MiB"])) == [12, 1.5e9, 16e9, 2 << 20]
    with pytest.raises(typer.BadParameter):
        parse_size("much")
