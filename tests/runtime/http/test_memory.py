"""A server stays within the memory that it has, on the host and on a GPU."""

import tempfile
from dataclasses import replace

import pytest
from starlette.exceptions import HTTPException

import hecompile
from hecompile import Connection, ResourceError, ServiceError
from hecompile.common import disk
from hecompile.runtime.http import deployment
from hecompile.runtime.http.backlog import Backlog
from hecompile.runtime.http.settings import Settings
from hecompile.runtime.schemes import ckks
from hecompile.runtime.schemes.protocol import MemoryNeeds
from tests.support import deployed
from tests.support.deployed import assert_right, id_of, rows
from tests.support.http import metric, serving

GB = 10**9


def needing(monkeypatch, **sizes):
    measure = ckks.Server.memory_needs
    monkeypatch.setattr(
        ckks.Server, "memory_needs", lambda self, _: replace(measure(self, "cpu"), **sizes)
    )


def test_a_program_that_does_not_fit_is_refused_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(deployment, "available_memory", lambda: 2 * GB)
    large = deployed.version(1)
    with serving(admin_token="root") as service:
        with monkeypatch.context() as patch:
            needing(patch, working_bytes=2 * GB)
            with pytest.raises(ResourceError, match=r"needs about 2.3\d GB .* has 2.00 GB"):
                serving(large)
            with pytest.raises(ServiceError, match="507"):
                hecompile.deploy(service.url, large, admin_token="root")
        assert service.versions == [id_of(deployed.program())]
        assert_right(hecompile.query(service.url, rows(1)), rows(1))


@pytest.mark.parametrize(("card", "keys"), [(80 * GB, 20), (12 * GB, 3), (2 * GB, 1)])
def test_max_keys_counts_the_memory_of_the_card(monkeypatch, card, keys):
    monkeypatch.setattr(deployment, "available_memory", lambda: 1000 * GB)
    needing(monkeypatch, key_bytes=GB, free_bytes=card)
    file = deployed.program().server_program
    assert deployment.Deployment([file], Settings(device="cuda")).max_keys == keys
    needing(monkeypatch, working_bytes=card)
    with pytest.raises(ResourceError, match="GPU"):
        deployment.Deployment([file], Settings(device="cuda"))


def test_expanded_keys_make_room_for_another_and_need_no_new_upload(monkeypatch):
    def bound():
        return sum(bool(held.binding) for held in service._deployment.keys.all())

    with serving() as service, Connection(service.url) as one, Connection(service.url) as other:
        one.predict(rows(1))
        other.predict(rows(1))
        assert bound() == 2
        service._deployment.keys.unbind()

        def room_for_one(self, device):
            return MemoryNeeds(0, GB, 3 * GB // 2 - bound() * GB)

        monkeypatch.setattr(ckks.Server, "memory_needs", room_for_one)
        for connection in (one, other, one):
            assert_right(connection.predict(rows(1)), rows(1))
            assert bound() == 1
        assert metric(service, "key_uploads_total") == 2


def test_more_keys_are_held_than_stay_expanded(monkeypatch):
    needing(monkeypatch, key_bytes=GB, free_bytes=8 * GB)
    with serving() as service:
        clients = [deployed.program().client() for _ in range(3)]
        for client in clients * 2:
            assert_right(hecompile.query(service.url, rows(1), client), rows(1))
        assert [bool(held.binding) for held in service._deployment.keys.all()] == [0, 1, 1]
        assert metric(service, "key_uploads_total") == 3


def test_waiting_bodies_are_bounded_in_bytes_but_one_always_has_a_place():
    backlog = Backlog(workers=1, max_queue=32, max_bytes=100)
    with backlog.place(500), pytest.raises(HTTPException, match="busy"), backlog.place(1):
        pass
    with backlog.place(60), backlog.place(40):
        assert backlog.length == 2


def test_without_a_scratch_folder_small_programs_are_served_and_large_ones_refused(monkeypatch):
    program = deployed.program()
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    with serving(program) as service:
        assert_right(hecompile.query(service.url, rows(1)), rows(1))
    monkeypatch.setattr(disk, "_SPOOL_MEMORY_BYTES", 1000)
    with pytest.raises(hecompile.FileError, match="TMPDIR"):
        serving(program)
