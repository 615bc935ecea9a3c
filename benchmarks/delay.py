"""A TCP proxy on loopback that behaves like a slow, distant link.

python -m benchmarks.delay PORT MEGABITS ROUND_TRIP_MS    # prints the port to connect to
"""

import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

_PIECE_BYTES = 1 << 16
_BUFFERED_SECONDS = 0.05  # of sending, beyond which the link pushes back


@contextmanager
def delaying_proxy(port, megabits, round_trip_ms):
    """A port that leads to `port`, at `megabits` a second each way. It runs in its own process."""
    command = [sys.executable, "-S", Path(__file__), *map(str, (port, megabits, round_trip_ms))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            yield int(proxy.stdout.readline())
        finally:
            proxy.terminate()


def relay(source, target, megabits, round_trip_ms):
    """Carry one direction between two connected sockets, until the source ends."""
    in_flight = queue.SimpleQueue()

    def deliver():
        with suppress(OSError):
            while (piece := in_flight.get()) is not None:
                time.sleep(max(0, piece[0] - time.monotonic()))
                target.sendall(piece[1])
            target.shutdown(socket.SHUT_WR)

    threading.Thread(target=deliver, daemon=True).start()
    free_at = 0.0
    with suppress(OSError):
        while data := source.recv(_PIECE_BYTES):
            free_at = max(free_at, time.monotonic()) + 8 * len(data) / (megabits * 1e6)
            in_flight.put((free_at + round_trip_ms / 2000, data))
            time.sleep(max(0, free_at - _BUFFERED_SECONDS - time.monotonic()))
    in_flight.put(None)


def _serve(port, *link):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for source, target in (ends, ends[::-1]):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=relay, args=(source, target, *link), daemon=True).start()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
