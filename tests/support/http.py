"""Real servers on loopback, for the tests of HTTP."""

import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hecompile import Service
from tests.support import deployed

# httpx.get would load the system's certificates anew for each call.
_http = httpx.Client(trust_env=False, headers={"Connection": "close"})
get, post = _http.get, _http.post


def serving(*programs, **settings):
    return Service(programs or deployed.program(), port=0, **settings)


def metric(service, name):
    families = text_string_to_metric_families(get(f"{service.url}/metrics").text)
    return sum(s.value for f in families for s in f.samples if s.name == f"hecompile_{name}")


def until(condition):
    for _ in range(2000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("the server never got there")
