"""Flower's simulation runtime, with the clients in this process rather than in Ray's workers.

Ray is a large download, and asks cloud metadata services about the machine even when its usage
statistics are off. Flower has no setting for another backend, so this one takes Ray's place.
"""

import sys
from copy import deepcopy
from types import SimpleNamespace

from flwr.server.superlink.fleet.vce import backend
from flwr.simulation import run_simulation


class InProcess(backend.Backend):
    """Runs one client at a time, on copies, as another process would."""

    num_workers = 1

    def build(self, app_fn):
        self.app = app_fn()

    def process_message(self, message, context):
        context = deepcopy(context)
        return self.app(deepcopy(message), context), context

    def is_worker_idle(self):
        return True

    def terminate(self):
        """There is nothing to stop."""


def run(server_app, client_app, clients):
    sys.modules[f"{backend.__name__}.raybackend"] = SimpleNamespace(RayBackend=InProcess)
    run_simulation(server_app, client_app, clients, backend_name="in-process")
