"""One complete way to run a network, and the circuit and figures that follow from it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hecompile.backends.ckks import costs
from hecompile.backends.ckks.bootstrap.bundles import refresh_together
from hecompile.backends.ckks.bootstrap.procedure import Bootstrapper
from hecompile.backends.ckks.costs import Price, Rates
from hecompile.backends.ckks.emit.emitter import Emitter
from hecompile.backends.ckks.layout.choose import Choice
from hecompile.backends.ckks.layout.layouts import Frame
from hecompile.backends.ckks.operations import Operation
from hecompile.backends.ckks.precision.modulus_chain import Ladder
from hecompile.backends.ckks.precision.stages import Needs
from hecompile.backends.ckks.translate import Network
from hecompile.backends.target import Figures, LayerCost
from hecompile.circuits.ckks import instructions as c
from hecompile.circuits.ckks.machine import PORTION_BYTES
from hecompile.common.arrays import Floats
from hecompile.crypto.ring.profile import CPU
from hecompile.crypto.rlwe.wire import packed_bytes

_TILE_BYTES = 2 << 20


@dataclass(frozen=True)
class Brief:
    """What every plan for a model has to meet."""

    batch_size: int
    security: int
    memory_bytes: int
    public_key: bool
    limits: Mapping[str, float]
    fillers: Mapping[str, Floats]


@dataclass(frozen=True)
class Estimate:
    circuit: c.Circuit
    figures: Figures
    cost: float
    """The server's time, with the client's and the bytes sent weighed in."""
    least_memory_bytes: int


@dataclass(frozen=True, eq=False)
class Plan:
    brief: Brief
    network: Network
    frame: Frame
    choices: Mapping[Operation, Choice]
    stages: Mapping[Operation, int]
    needs: Needs
    ladder: Ladder
    levels: Sequence[int]
    """Of each stage."""
    bootstrapper: Bootstrapper | None = None
    bundle_capacity: int = 0
    """The features that values may share a bootstrap in, if they do."""

    @cached_property
    def sketch(self) -> Estimate:
        return self.build(sketch=True)

    def _highest_reads(self, operations: Iterable[Operation]) -> dict[Operation, int]:
        highest: dict[Operation, int] = {}
        for operation in operations:
            level = self.levels[self.stages[operation]] + 1
            highest |= {source: max(highest.get(source, 0), level) for source in operation.sources}
        return highest

    def _runs(self) -> list[list[Operation]]:
        """A bundle needs all its values at once, so what lies between two cuts goes together."""
        if not self.bundle_capacity:
            return [list(self.stages)]
        cuts = np.cumsum(np.diff(self.levels, prepend=self.levels[0] + 1) >= 0)
        runs: list[list[Operation]] = [[] for _ in range(cuts[-1] + 1)]
        for operation, stage in self.stages.items():
            runs[cuts[stage]].append(operation)
        return runs

    def _emit(self, rates: Rates, sketch: bool) -> Emitter:
        top = len(self.ladder.rungs) - 1
        emitter = Emitter(self.ladder, rates, self.frame.stride, sketch, self.needs)
        highest = self._highest_reads(self.stages)
        for run in self._runs():
            if self.bundle_capacity:
                earlier = {o: n for o, n in self._highest_reads(run).items() if o in emitter.values}
                refresh_together(emitter, earlier, self.bundle_capacity)
            for operation in run:
                choice = self.choices[operation]
                if operation.sources:
                    emitter.compute(operation, choice, self.levels[self.stages[operation]])
                else:
                    level = highest.get(operation, top) if self.bootstrapper else top
                    emitter.receive(operation, operation.node, choice.layout, level)
        return emitter

    def _parameters(self, main: c.Block, blocks: list[c.Block]) -> c.Parameters:
        ring = self.ladder.ring
        keys = c.sized_keys(blocks, ring.slots)
        special = max([sized.key.special for sized in keys] + [int(self.brief.public_key)])
        inputs, outputs = {}, {}
        for step in main.instructions:
            if isinstance(step, c.Receive):
                held = self.network.inputs[step.name]
                presentation = self.choices[held.operation].presentation
                assert presentation
                sizes = (step.result.limbs, step.result.scale)
                inputs[step.name] = c.Port(
                    presentation.table(), held.unit, *sizes, presentation.paired
                )
        for name, held in self.network.outputs.items():
            shape = main.instructions[main.outputs[name]].result
            elements = self.choices[held.operation].layout.elements()
            outputs[name] = c.Port(elements, held.unit, shape.limbs, shape.scale)
        tile = ring.degree
        if self.frame.features == 1:
            widest = max(step.result.count for step in main.instructions)
            while tile > 64 and (tile * widest * 24 > _TILE_BYTES or tile == ring.degree):
                tile //= 2
        return c.Parameters(
            replace(ring, special=ring.special[:special]),
            self.brief.security,
            self.frame.rows,
            self.frame.stride,
            tile,
            keys,
            inputs,
            outputs,
            {n: self.brief.limits[n] / port.unit.min() for n, port in outputs.items()},
            self.brief.fillers,
            self.brief.public_key,
        )

    def build(self, sketch: bool) -> Estimate:
        ring, rates = self.ladder.ring, Rates(self.ladder.ring)
        emitter = self._emit(rates, sketch)
        main = emitter.block({name: held.operation for name, held in self.network.outputs.items()})
        refreshes = sum(s.result.count for s in main.instructions if isinstance(s, c.Bootstrap))
        refresh = self.bootstrapper.emit(rates, sketch) if self.bootstrapper and refreshes else None
        parameters = self._parameters(main, [main, *([refresh.block] if refresh else [])])
        one = costs.price_block(rates, refresh.block, ring.degree)[0] if refresh else Price(0)
        whole, times = costs.price_block(rates, main, parameters.tile, one)

        def wire_bytes(ports: Mapping[str, c.Port]) -> int:
            sizes = ((port.count, ring.basis(port.limbs)) for port in ports.values())
            return sum(packed_bytes(count, ring.degree, primes) for count, primes in sizes)

        chunks = -(-self.brief.batch_size // self.frame.rows)
        request, response = wire_bytes(parameters.inputs), 2 * wire_bytes(parameters.outputs)
        keys = sum(
            rates.key_bytes(key.limbs, key.key.special, key.key.slack) for key in parameters.keys
        )
        # Whole stacks of a full batch are too large for the pool to keep their pages.
        idle = CPU.idle_bytes // 8 if self.frame.features == 1 else CPU.idle_bytes
        working = whole.scratch_bytes + min(whole.scratch_bytes // 2, idle)
        weights = whole.weight_bytes + one.weight_bytes
        stored = sum(
            term.diagonals.nbytes + term.products.nbytes
            for block in [main, *([refresh.block] if refresh else [])]
            for step in block.instructions
            if isinstance(step, c.Diagonals)
            for term in step.terms
        )
        fixed = costs.BASE_BYTES + keys + request + response + stored
        wanted = parameters.expanded_key_bytes + weights
        if fixed + working + wanted > self.brief.memory_bytes:
            working += 2 * PORTION_BYTES
        cache = max(0, self.brief.memory_bytes - fixed - working)
        # What the cache cannot hold is made again at each use; keys have first claim on it.
        missing = float(np.clip((wanted - cache) / max(weights, 1), 0, 1))
        uses = whole.weight_bytes + one.weight_bytes * refreshes * (
            cache < wanted - whole.weight_bytes
        )
        seconds = chunks * (whole.seconds + rates.encode(missing * uses / 8))
        seconds *= 1.5 if cache < parameters.expanded_key_bytes else 1
        sent = sum(port.count * rates.request(port.limbs) for port in parameters.inputs.values())
        cost = seconds + chunks * (sent + response * costs.REQUEST_BYTE) + keys * costs.KEY_BYTE
        cost += max(0, min(weights, cache) - costs.FREE_WEIGHT_BYTES) * costs.WEIGHT_BYTE
        typical, spent = seconds * costs.TYPICAL_SHARE, defaultdict[str, float](float)
        for node, time in zip(emitter.nodes, times, strict=True):
            spent[node] += time * typical / whole.seconds
        depths = {operation.node: stage for operation, stage in self.stages.items()}
        figures = Figures(
            depth=max(self.stages.values()),
            request_bytes=chunks * request,
            response_bytes=chunks * response,
            evaluation_key_bytes=keys,
            estimated_seconds=typical,
            estimated_memory_bytes=fixed + working + min(cache, wanted),
            layers=tuple(LayerCost(node, depths[node], time) for node, time in spent.items()),
            parameters={
                "ring_degree": ring.degree,
                "modulus_bits": parameters.ring.modulus_bits,
                "primes": len(ring.primes),
                "rows_per_ciphertext": self.frame.rows,
                "switching_keys": len(parameters.keys),
                "bootstraps": refreshes,
            },
        )
        circuit = c.Circuit(parameters, main, refresh, working, cache)
        return Estimate(circuit, figures, cost, fixed + working)
