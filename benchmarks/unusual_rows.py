"""White, inverted and noise images among ordinary ones, under real encryption."""

import numpy as np

import hecompile
from benchmarks.measure import ROOT, publish
from benchmarks.models import cryptonets, reference


def mixed(case, count):
    """Ordinary images with unusual ones spread among them, and which those are."""
    rows, rng = case.rows(count).copy(), np.random.default_rng(0)
    places = rng.permutation(count)[: min(count // 4, 300)]
    white, inverted, noise = places[:1], places[1::2], places[2::2]
    rows[white], rows[inverted], rows[noise] = 1, 1 - rows[inverted], rng.random(rows[noise].shape)
    return rows, np.isin(np.arange(count), places)


def measure(case, batch_size):
    program = case.compile(batch_size, task="classification")
    rows, is_unusual = mixed(case, max(batch_size, 64))
    client = program.client()
    # One request and no second try, which is all that a remote client gets by default.
    response = program.server(client.evaluation_key).run_lazily(client.encrypt_lazily(rows))
    try:
        found = client.decrypt(response)
    except hecompile.DivergenceError as error:
        found = error.outputs
    expected = case.expected(rows)
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return {
        "model": case.name,
        "batch size": batch_size,
        "proven": "yes" if program.report.is_proven else "no",
        "ordinary rows lost": f"{np.isnan(errors[~is_unusual]).sum()} of {(~is_unusual).sum():,}",
        "unusual rows flagged": f"{np.isnan(errors[is_unusual]).sum()} of {is_unusual.sum()}",
        "worst ordinary row": f"{np.nanmax(errors[~is_unusual]):.1%}",
        "worst unusual row": f"{np.nanmax(errors[is_unusual], initial=0):.1%}",
    }


def run(_):
    table = []
    for case in (reference("mlp_relu"), reference("mlp_sigmoid"), cryptonets()):
        for batch_size in (1, 64, 4096):
            table.append(measure(case, batch_size))
            print(table[-1], flush=True)
    publish("unusual", table, ROOT / "docs/approximation.md")
