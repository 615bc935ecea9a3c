"""Compile and check each model. `python -m benchmarks.promise.section WORD` tries only some."""

import sys

import hecompile
from benchmarks.measure import publish
from benchmarks.promise.models import MODELS


def outcome(model):
    source, known, new = model.prepared()
    row = {"model": model.name, "difficulty": model.difficulty, "new rows": len(new)}
    try:
        program = hecompile.compile(source, known)
    except hecompile.Error as error:
        print(f"{model.name}: {error}", file=sys.stderr)
        return row | {"depth": "", "unanswered": "", "nearest its limit": "", "promise": "refused"}
    check = program.check(source, new)
    worst = max(check.clauses, key=lambda clause: clause.lower_bound / clause.limit)
    return row | {
        "depth": program.report.depth,
        "unanswered": len(check.unanswered_rows),
        "nearest its limit": str(worst),
        "promise": "kept" if check.passes else "broken",
    }


def outcomes(models):
    for model in models:
        row = outcome(model)
        print(*row.values(), sep=" | ", flush=True)
        yield row


def run(arguments):
    publish("promise", list(outcomes(MODELS)))


if __name__ == "__main__":
    chosen = [model for model in MODELS if any(word in model.name for word in sys.argv[1:] or [""])]
    sys.exit(sum(row["promise"] != "kept" for row in outcomes(chosen)) > 0)
