"""Stacks that are alive never share memory, and freed memory is used again."""

import numpy as np

from hecompile.crypto.ring.cpu import memory

N = 1 << 16


def test_live_stacks_keep_their_values(monkeypatch):
    monkeypatch.setattr(memory, "IDLE_BYTES", 128 << 20)  # so that some do not fit
    rng, pool, live = np.random.default_rng(0), memory.Pool(), {}
    for number in range(200):
        stack = pool.empty(int(rng.integers(1, 20)), 2, int(rng.integers(1, 5)), N, False)
        live[number] = stack[..., :: N // 4]  # a view alone holds it
        del stack
        live[number][:] = number
        assert all((view == own).all() for own, view in live.items())
        assert not any(np.may_share_memory(live[number], live[n]) for n in live if n != number)
        if len(live) > 5:
            del live[rng.choice(list(live))]


def test_a_large_stack_reuses_the_pages_of_one_of_another_size():
    pool = memory.Pool()
    address = pool.empty(40, 2, 3, N, False).ctypes.data
    assert pool.empty(7, 2, 3, N, False).ctypes.data == address
