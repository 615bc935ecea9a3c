"""All of a model's trees as one list of rules on its inputs, and what the graph does with them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.trees.conditions import Comparisons, none_fails
from hecompile.frontend.trees.thresholds import BELOW, NO_THRESHOLDS, Thresholds, Tracer
from hecompile.ir.affine import AffineForm
from hecompile.ir.factors import Gather, Matrix
from hecompile.ir.graph import Add, Function, Graph, Linear, Node
from hecompile.ir.rewrite import merged_origin
from hecompile.runtime.interface.steps import Interface

HOLDS = "rule holds"
"""In an affine form, the source that has a bit for each rule."""


@dataclass(frozen=True, eq=False)
class RuleSet:
    thresholds: Thresholds
    dtype: str
    """The float type whose ranks the thresholds are."""
    conditions: AffineForm[str]
    """Bits, in terms of `BELOW` and of the circuit's inputs."""
    members: Matrix
    """`[rules, conditions]`: ones for the conditions that all have to hold."""
    results: Mapping[str, AffineForm[str]]
    """The nodes through which the rest of the graph reads the rules, in terms of `HOLDS`."""
    with_gaps: frozenset[int]
    """The columns that some split has a branch for NaN in."""
    origin: tuple[str, ...]

    @property
    def count(self) -> int:
        return int(self.members.shape[0])

    @property
    def longest(self) -> int:
        """The most conditions in a rule."""
        return int(np.diff(self.members.indptr).max())

    @property
    def failures(self) -> AffineForm[str]:
        """How many of each rule's conditions fail."""
        lengths: Floats = self.members.sum(axis=1)
        return self.conditions.mapped(-self.members) + lengths


@dataclass(frozen=True, eq=False)
class _Group:
    """The rules that are the elements of one node."""

    thresholds: Thresholds
    conditions: AffineForm[str]
    members: Matrix
    has_missing_branch: bool


def find_rules(graph: Graph, interface: Interface) -> RuleSet | None:
    """None if the graph compares nothing that the client could spell out for it."""
    compared = {
        name: (node.source, node.function)
        for name, node in graph.nodes.items()
        if isinstance(node, Function) and isinstance(node.function, Comparisons)
    }
    if not compared:
        return None
    is_double = any(function.dtype == "float64" for _, function in compared.values())
    dtype = "float64" if is_double else "float32"
    tracer, groups = Tracer(graph, interface, dtype), dict[str, _Group]()
    for name, node in graph.nodes.items():
        if name in compared and (restated := tracer.restate(*compared[name])):
            alone = sparse.eye_array(node.size, format="csr")
            groups[name] = _Group(*restated, alone, compared[name][1].has_missing_branch)
        elif is_rule(node):
            conditions, members = conditions_of(graph, node)
            signs = graph.nodes[conditions]
            if isinstance(signs, Linear) and (bits := groups.get(signs.source)):
                form = bits.conditions.through(signs)
                groups[name] = _Group(bits.thresholds, form, members, bits.has_missing_branch)
    results = dict(_results(graph, groups))
    return _merged(graph, groups, results, dtype) if results else None


def is_rule(node: Node) -> bool:
    return isinstance(node, Function) and node.function is none_fails


def conditions_of(graph: Graph, rules: Node) -> tuple[str, Matrix]:
    """The node that holds the conditions of these rules, and the members of each rule."""
    failures = graph.nodes[rules.sources[0]]
    assert isinstance(failures, Linear)
    return failures.source, -failures.factors[0].matrix()


def _results(graph: Graph, groups: Mapping[str, _Group]) -> Iterator[tuple[str, AffineForm[str]]]:
    """The last nodes that are affine in the groups, with each group as a source."""
    affine = set(groups)
    for name, node in graph.nodes.items():
        if isinstance(node, Linear | Add) and affine.issuperset(node.sources):
            affine.add(name)
    # Going backwards finds those that something else reads, and those that they are made of.
    read, needed = set(graph.outputs.values()), set[str]()
    for name, node in reversed(list(graph.nodes.items())):
        if name not in groups and (name in read or name in needed):
            (needed if name in affine else read).update(node.sources)
    forms: dict[str, AffineForm[str]] = {}
    for name, node in graph.nodes.items():
        if name not in affine or not (name in read or name in needed):
            continue
        if name in groups:
            forms[name] = AffineForm.of(name, node.size)
        elif isinstance(node, Linear):
            forms[name] = forms[node.source].through(node)
        else:
            forms[name] = forms[node.sources[0]] + forms[node.sources[1]]
        if name in read:
            yield name, forms[name]


def _merged(
    graph: Graph, groups: Mapping[str, _Group], results: Mapping[str, AffineForm[str]], dtype: str
) -> RuleSet:
    """The groups as one, without the rules, conditions and thresholds that no result needs."""
    read = {name for form in results.values() for name in form.matrices}
    groups = {name: group for name, group in groups.items() if name in read}
    thresholds, numbers = Thresholds.joined([g.thresholds for g in groups.values()]).distinct()
    forms, gaps = [], [NO_THRESHOLDS.columns]
    for group in groups.values():
        own, numbers = np.split(numbers, [len(group.thresholds)])
        forms.append(
            substituted(group.conditions, BELOW, Gather.select(own, len(thresholds)).weight)
        )
        gaps += [group.thresholds.columns] * group.has_missing_branch
    conditions = _stacked(forms)
    members = sparse.csr_array(sparse.block_diag([group.members for group in groups.values()]))
    weights = {
        name: _side_by_side(form, {key: graph.nodes[key].size for key in groups})
        for name, form in results.items()
    }

    rules = _used_columns(sparse.vstack(list(weights.values())))
    rules = rules if len(rules) else np.zeros(1, np.int64)
    used = _used_columns(members[rules])
    conditions = conditions[used]
    matrices = {source: m for source, m in conditions.matrices.items() if m.count_nonzero()}
    compared = _used_columns(matrices[BELOW]) if BELOW in matrices else NO_THRESHOLDS.columns
    if len(compared):
        matrices[BELOW] = matrices[BELOW][:, compared]
    # Conditions that are all constant still have to be computed from something.
    matrices = matrices or {
        name: sparse.csr_array((len(used), graph.nodes[name].size)) for name in graph.inputs[:1]
    }
    return RuleSet(
        thresholds[compared],
        dtype,
        AffineForm(matrices, conditions.bias),
        members[rules][:, used],
        {n: AffineForm({HOLDS: weights[n][:, rules]}, form.bias) for n, form in results.items()},
        frozenset(np.concatenate(gaps).tolist()),
        merged_origin(*(graph.nodes[name] for name in groups)),
    )


def substituted(form: AffineForm[str], source: str, matrix: Matrix) -> AffineForm[str]:
    """The form, once `source` has become `matrix` times a new vector of that name."""
    matrices = {key: m @ matrix if key == source else m for key, m in form.matrices.items()}
    return AffineForm(matrices, form.bias)


def _stacked(forms: list[AffineForm[str]]) -> AffineForm[str]:
    """In time linear in their number, which may be that of the trees."""
    widths = {source: m.shape[1] for form in forms for source, m in form.matrices.items()}
    matrices = {
        source: sparse.vstack(
            [form.matrices.get(source, sparse.csr_array((form.size, width))) for form in forms],
            format="csr",
        )
        for source, width in widths.items()
    }
    return AffineForm(matrices, np.concatenate([form.bias for form in forms]))


def _side_by_side(form: AffineForm[str], sizes: Mapping[str, int]) -> Matrix:
    blocks = [form.matrices.get(key, sparse.csr_array((form.size, n))) for key, n in sizes.items()]
    return sparse.hstack(blocks, format="csr")


def _used_columns(matrix: Matrix) -> Indices:
    return np.asarray(np.unique(matrix.nonzero()[1]), np.int64)
