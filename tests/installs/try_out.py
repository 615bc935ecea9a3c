"""Use an installed hecompile, and the extras named as arguments, in the current folder.

Each extra needs a function of its name here.
"""

import subprocess
import sys
from importlib.util import find_spec
from queue import SimpleQueue
from threading import Thread
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser

import hecompile

MODEL = """<ir_version: 9, opset_import: ["" : 18]>
    g (int32[N, 2] x) => (int32[N, 2] y) { y = Mul(x, x) }"""
ROWS = np.int32([[-3, 2], [0, 1], [3, -1]])
COMMAND = [sys.executable, "-m", "hecompile"]


def command(line):
    subprocess.run([*COMMAND, *line.split()], check=True, stdout=subprocess.DEVNULL)


def require_squares(found):
    np.testing.assert_array_equal(found, ROWS**2)


def base():
    assert "site-packages" in hecompile.__file__ and not find_spec("seal")
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.save("rows.npy", ROWS)
    command("--help")
    command("compile --help")
    command("model.onnx --input-range -3 3 --task regression")
    command("predict model.fhe rows.npy -o found.npy")
    require_squares(np.load("found.npy"))


def serve():
    arguments = ["serve", "model.fhe/server.hec", "--port", "0"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            with hecompile.Connection(server.stderr.readline().split()[-1]) as connection:
                require_squares(connection.predict(ROWS))
        finally:
            server.terminate()


def parquet():
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"a": ROWS[:, 0], "b": ROWS[:, 1]}), "rows.parquet")
    command("predict model.fhe rows.parquet -o found.parquet")
    require_squares(np.transpose(pyarrow.parquet.read_table("found.parquet").columns))


def cluster():
    from distributed import LocalCluster

    program = hecompile.load("model.fhe")
    client = program.client()
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as dask:
        server = program.server(client.evaluation_key, cluster=dask.scheduler_address)
        require_squares(client.decrypt(server.run(client.encrypt(ROWS))))
        server.close()


def parties():
    """Oblivious transfers, which need libsodium, over a WebSocket."""
    from websockets.sync.client import connect
    from websockets.sync.server import serve as listen

    from hecompile.crypto.twoparty.base_ot import transfer_keys

    def transfer(link):
        channel = SimpleNamespace(send=link.send, receive=lambda size: link.recv())
        channel.exchange = lambda message: link.send(message) or link.recv()
        return transfer_keys(channel, [0, 1])

    theirs = SimpleQueue()
    with listen(lambda link: theirs.put(transfer(link)), "127.0.0.1", 0) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        with connect(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", proxy=None) as link:
            (_, chosen, _), (pairs, _, _) = transfer(link), theirs.get(timeout=60)
    assert chosen == [pairs[0][0], pairs[1][1]]

    from hecompile import federated
    from hecompile.federated import attendance, relay  # noqa: F401

    private = federated.average(np.zeros((3, 1000)), clip=1.0, epsilon=8)
    assert 0.8 < private.mean.std() / private.noise < 1.2


def flower():
    from hecompile.federated.flower import EncryptedAveraging, Strategy

    assert issubclass(EncryptedAveraging, Strategy)


def cuda():
    """Needs no card: a kernel is compiled down to machine code."""
    import cupy  # noqa: F401
    from numba.cuda import dispatcher

    from hecompile.crypto.ring.cuda import machine_code, pointwise

    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(8, 0))
    assert machine_code.assemble(machine_code.ptx(pointwise.tensor, 80), 80).startswith(b"\x7fELF")


def tfhe():
    program = hecompile.compile("model.onnx", input_range=(-3, 3), backend="tfhe")
    require_squares(program.predict(ROWS))


if __name__ == "__main__":
    for name in ["base", *sys.argv[1:]]:
        globals()[name]()
        print(
            f"{name} works on Python {sys.version.split()[0]}, numpy {np.__version__}", flush=True
        )
