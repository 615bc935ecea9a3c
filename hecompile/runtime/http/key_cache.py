"""The evaluation keys that a server holds for its clients."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey
from hecompile.runtime.http.versions import Version
from hecompile.runtime.server import Server


@dataclass(eq=False)
class Binding:
    """A key made ready for one version. It holds the key's expanded form, which is far larger."""

    version: Version
    server: Server
    has_run: bool = False


@dataclass(eq=False)
class HeldKey:
    """A client's upload. It serves every version that has its parameters, one at a time."""

    key: EvaluationKey
    binding: Binding | None = None


class KeyCache:
    """Keys by id, from the one unused for longest to the one used last."""

    def __init__(self, on_eviction: Callable[[], None]) -> None:
        self._keys: OrderedDict[str, HeldKey] = OrderedDict()
        self._on_eviction, self._lock = on_eviction, threading.Lock()

    def __len__(self) -> int:
        return len(self._keys)

    def all(self) -> list[HeldKey]:
        with self._lock:
            return list(self._keys.values())

    def get(self, key_id: str) -> HeldKey | None:
        with self._lock:
            if key_id in self._keys:
                self._keys.move_to_end(key_id)
            return self._keys.get(key_id)

    def add(self, held: HeldKey, capacity: int) -> None:
        """A key that is held already is never replaced by another's upload."""
        with self._lock:
            self._keys.setdefault(held.key.header.key, held)
        while len(self) > capacity and self.evict():
            pass

    def remove(self, key_id: str) -> None:
        with self._lock:
            self._keys.pop(key_id, None)

    def evict(self, spared: HeldKey | None = None) -> bool:
        """Drop the key unused for longest, if there is one. Its client will upload it again."""
        for held in self.all():
            if held is not spared:
                self.remove(held.key.header.key)
                self._on_eviction()
                return True
        return False

    def unbind_beyond(self, count: int, spared: HeldKey) -> None:
        """Leave at most `count` bindings besides that of `spared`: those used last."""
        bound = [held for held in self.all() if held.binding and held is not spared]
        for held in bound[: max(0, len(bound) - count)]:
            held.binding = None

    def unbind(self, spared: HeldKey | None = None) -> bool:
        """Drop the binding unused for longest, if there is one. It is made again when needed."""
        for held in self.all():
            if held.binding and held is not spared:
                held.binding = None
                return True
        return False
