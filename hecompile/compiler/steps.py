"""The steps that rewrite a job's graph, each with its line for the report."""

from collections.abc import Iterable
from dataclasses import replace

from hecompile.compiler.job import Job
from hecompile.ir.graph import Graph
from hecompile.passes.depth import depth
from hecompile.passes.fuse_linear import fuse_linear


def hand_to_client(job: Job) -> Job:
    """The front end has done this already, so there is only the telling."""
    layers = [layer.operator for layer in job.imported.layers if layer.on_client]
    return job.after("hand to client", f"{_listed(layers)} left the circuit") if layers else job


def fuse(job: Job) -> Job:
    fused = fuse_linear(job.graph)
    judge = replace(job.judge, graph=fused)
    return job.after("fuse linear", _compared(job.graph, fused), graph=fused, judge=judge)


def _compared(before: Graph, after: Graph) -> str:
    layers = [len(graph.nodes) - len(graph.inputs) for graph in (before, after)]
    return f"{layers[0]} nodes became {layers[1]}, and depth {depth(before)} became {depth(after)}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
