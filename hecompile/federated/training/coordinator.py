"""The coordinator's side of a training. It holds no secret, and learns the trained model."""

import logging
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import onnx

from hecompile.common.arrays import Floats
from hecompile.crypto.ckks.encoding import decode, encode
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.crypto.rlwe.encryption import encrypt
from hecompile.crypto.rlwe.switching import Switcher
from hecompile.crypto.rlwe.threshold.decryption import combine
from hecompile.crypto.rlwe.threshold.refresh import RefreshShare, refreshed
from hecompile.errors import FileError
from hecompile.federated import parcels
from hecompile.federated.joint_key import KeyCoordinator, Ready, Share
from hecompile.federated.members import Members
from hecompile.federated.messages import Record, Signed
from hecompile.federated.parcels import Parcel
from hecompile.federated.polling import Exchange
from hecompile.federated.training import losses, plan, records, statistics
from hecompile.federated.training.layer import SQUARED
from hecompile.federated.training.plan import BASE_LIMBS, DEGREE, TOP_LIMBS, Descent, Layout
from hecompile.federated.training.products import each
from hecompile.federated.training.statistics import Standardization
from hecompile.federated.training.task import Task

log = logging.getLogger("hecompile.federated.training")

_FALSE_PART = "a member sent a false ciphertext or share; nothing useful was opened"


class Coordinator:
    """Making one makes the keys and opens the statistics. `run` does the rest."""

    def __init__(self, exchange: Exchange, members: Members, task: Task) -> None:
        self._task, self._context = task, plan.context()
        self._keys = keys = KeyCoordinator(exchange, members, task.id, self._context, TOP_LIMBS)
        self.layout = layout = Layout(task, records.row_counts(keys.assembly))
        small, large, self._conjugation, *self._folds = keys.evaluation_keys(layout.keys)
        self._square = None if task.loss == SQUARED else self._folds.pop()

        unchanged = 0 if task.loss == SQUARED else layout.outputs
        columns = layout.inputs - 1 + layout.outputs - unchanged
        moments = self._sum("describe", records.Describe(), 2 * columns)
        self.standardization = Standardization.of(moments, layout.rows, unchanged)
        sums = self._sum("curvature", records.Standardize(self.standardization), 2)
        curvature, loss = (float(total / layout.rows) for total in sums)
        if not 0 < curvature <= 2 * layout.inputs * layout.outputs:
            raise keys.poll.failure(_FALSE_PART)
        own = self.standardization.standardized(task.weights)
        loss += task.settings.penalty / layout.rows * float((own**2).sum()) / 2
        is_warm = loss < losses.loss_at_zero(task.loss, layout.outputs)
        self.descent = descent = Descent(layout, curvature, own if is_warm else 0 * own)
        turns = (Parcel.of(small.packed), Parcel.of(large.packed))
        keys.ask("start", records.Start(curvature, is_warm, turns), Ready)

        start = encode(layout.paired(descent.start.T), descent.weight_scale, DEGREE)
        self._velocity = encrypt(keys.public_key, start, layout.product_limbs + 1)
        self.total = self._velocity * 0
        """The weights, at the descent's `result_scale` once all steps are taken."""
        self._one = Polynomials.from_integers(
            self._context, np.eye(1, DEGREE), self._context.ring.primes
        )

    def run(self) -> onnx.ModelProto:
        steps = self._task.settings.steps
        for number in range(steps):
            log.info("step %d of %d", number + 1, steps)
            self.step(number)
        return self.finish()

    def step(self, number: int) -> None:
        """One step of the descent that `plan` describes."""
        descent, layout, factor = self.descent, self.layout, number + 1
        limbs = layout.product_limbs
        ahead = self.total + self._velocity * (2 * factor)
        weights = (ahead * round(plan.prime(limbs + 1) / (factor * (factor + 1)))).rescaled()
        links = {tile: Parcel.of(self._link(x)) for tile, x in self._margins(weights).items()}
        parts = self._keys.ask(
            "backward",
            {n: records.Backward([links[t] for t in layout.tiles(n)]) for n in layout.counts},
            Parcel,
            lambda _, part: part.ciphertext(self._context, layout.outputs, BASE_LIMBS),
            parcels.size(self._context, 2 * layout.outputs, BASE_LIMBS),
        )
        gradient = reduce(add, parts)
        for fold in self._folds:
            gradient += each(fold.apply, gradient)
        decay = round(plan.prime(BASE_LIMBS + 1) * descent.rate / 2 * descent.decay)
        gradient += (weights.modulo(self._context.ring.basis(BASE_LIMBS + 1)) * decay).rescaled()
        self._velocity -= self._refreshed(gradient, limbs + 1) * factor
        self.total += self._velocity * (2 * factor)

    def finish(self) -> onnx.ModelProto:
        result = self.total.modulo(self._context.ring.basis(BASE_LIMBS))
        opened = self._opened("open", records.Open(parcels.packed(result.parts[1])), result)
        weights: Floats = self.layout.unpaired(decode(opened.floats(), self.descent.result_scale)).T
        if not np.linalg.norm(weights) <= self.descent.largest_norm:
            raise self._keys.poll.failure(_FALSE_PART)
        requests = dict.fromkeys(self.layout.counts, records.Finish(weights.tolist()))
        self._keys.poll.ask("finish", requests, Ready, lambda _, reply: reply)
        return self._task.trained(self.standardization.restored(weights))

    def _margins(self, weights: Ciphertext) -> dict[int, Ciphertext]:
        """All members' rows by tile, so that one sigmoid serves those who share a tile."""
        context, layout, tiles = self._context, self.layout, dict[int, Ciphertext]()

        def gather(name: str, reply: records.Tiles) -> None:
            if len(reply.tiles) != len(layout.tiles(name)):
                raise FileError("it has the wrong number of tiles")
            for tile, parcel in zip(layout.tiles(name), reply.tiles, strict=True):
                part = parcel.ciphertext(context, layout.margins, BASE_LIMBS)
                tiles[tile] = tiles[tile] + part if tile in tiles else part

        most = max(len(layout.tiles(name)) for name in layout.counts)
        size = most * parcels.size(context, 2 * layout.margins + 1, BASE_LIMBS)
        self._keys.ask("forward", records.Forward(Parcel.of(weights)), records.Tiles, gather, size)
        return tiles

    def _link(self, halves: Ciphertext) -> Ciphertext:
        x, descent = halves + each(self._conjugation.apply, halves), self.descent
        stretches = descent.sigmoid.stretches if descent.sigmoid else ()
        for (limbs, scale), stretch in zip(descent.link_levels, (*stretches, None), strict=True):
            if len(x.primes) < limbs:
                x = self._refreshed(x, limbs)
            if stretch:
                x = each(partial(self._cubic, 3 * (scale / stretch) ** 2 / x.primes[-1]), x)
        return x

    def _cubic(self, constant: float, x: Ciphertext) -> Ciphertext:
        """`x (constant - x ** 2)`. The cubic's leading coefficient goes into the scale."""
        square = self._multiplied(x, x, 1)
        factor = -square + self._one.modulo(square.primes) * round(constant)
        return self._multiplied(x, factor, 2)

    def _multiplied(self, left: Ciphertext, right: Ciphertext, shed: int) -> Ciphertext:
        """The product modulo the primes of `right`, relinearized and rescaled in one division."""
        assert self._square
        context, primes, limbs = self._context, right.primes, len(right.primes)
        product = context.device.empty(len(left), 3, limbs, DEGREE)
        basis = context.arithmetic.tables.basis(primes)
        context.device.tensor(product, left.stack[:, :, :limbs], right.stack, 1, None, basis)
        key = (self._square.sized.key, self._square.samples.stack)
        stack = Switcher(context.arithmetic).switch_last(product, *key, limbs - shed)
        return Ciphertext(context, primes[:-shed], stack)

    def _refreshed(self, x: Ciphertext, limbs: int) -> Ciphertext:
        context, count = self._context, len(x)

        def check(_: str, reply: records.Refreshing) -> RefreshShare:
            return RefreshShare(
                parcels.unpacked(context, reply.decrypting, count, x.primes),
                parcels.unpacked(context, reply.encrypting, count, context.ring.basis(limbs)),
            )

        request = records.Refresh(count, limbs, parcels.packed(x.parts[1]))
        size = parcels.size(context, count, BASE_LIMBS + limbs)
        return refreshed(x, self._ask_quorum("refresh", request, records.Refreshing, check, size))

    def _sum(self, phase: str, request: Record, count: int) -> list[Fraction]:
        context, assembly, parts = self._context, self._keys.assembly, []

        def check(name: str, signed: Signed) -> Signed:
            summand = signed.opened(records.Summand, {name: assembly.keys[name]}, assembly.id)
            parts.append(summand.upload.ciphertext(context, 1, TOP_LIMBS))
            return signed

        uploads = self._keys.ask(phase, request, Signed, check, parcels.size(context, 2, TOP_LIMBS))
        opened = self._opened("sum", records.OpenSum(uploads), reduce(add, parts))
        *sums, empty = statistics.from_plaintext(opened, count + 1)
        if empty:
            raise self._keys.poll.failure(_FALSE_PART)
        return sums

    def _opened(self, phase: str, request: Record, x: Ciphertext) -> Polynomials:
        def check(_: str, share: Share) -> Polynomials:
            return parcels.unpacked(self._context, share.polynomials, len(x), x.primes)

        size = parcels.size(self._context, len(x), len(x.primes))
        return combine(x.parts[0], self._ask_quorum(phase, request, Share, check, size))

    def _ask_quorum(
        self, phase: str, request: Record, kind: Any, check: Callable[[str, Any], Any], size: int
    ) -> list[Any]:
        return self._keys.ask(phase, dict.fromkeys(self._keys.quorum, request), kind, check, size)
