"""The operators that count the words of a document. The client runs them all."""

from dataclasses import replace
from typing import Any

import numpy as np

from hecompile.errors import FileError
from hecompile.frontend.builder.counts import Counts
from hecompile.frontend.builder.elements import elements_of, rows_of
from hecompile.frontend.builder.limits import MixesRows, Unsupported, check_size
from hecompile.frontend.builder.text import Cells
from hecompile.frontend.operators.registry import Call, attribute_value, operator
from hecompile.runtime.interface.documents import Normalize, TokenCounts, Tokenize

_ON_CLIENT = "Run by the client, on a text input"
_TOKENS = 2
"""The length that stands in for that of an axis of tokens, which differs from row to row."""


def _documents(call: Call) -> Cells:
    x = call.inputs[0]
    if not isinstance(x, Cells) or any(cell.table for cell in x.cells):
        raise Unsupported("is supported only on the text of an input, as it is")
    return x


def _staged(x: Cells, stage: Normalize | Tokenize) -> Cells:
    return x.changed(lambda cell: replace(cell, stages=(*cell.stages, stage)), object)


def _require_one_row(call: Call, reason: str) -> None:
    """The model is then read again, for one row at a time."""
    if call.builder.batch > 1:
        raise Unsupported(f"{reason}, so that rows change each other; export it for one row")


@operator("StringNormalizer", _ON_CLIENT, folds=False)
def normalize_text(call: Call) -> list[Any]:
    locale, stopwords = call.get("locale", ""), tuple(sorted(call.get("stopwords", ())))
    if locale[:2] in ("tr", "az"):
        raise Unsupported(f"changes case as the locale {locale!r} does; leave the locale out")
    if stopwords:
        _require_one_row(call, "drops stop words from a whole batch")
    case, is_sensitive = call.get("case_change_action"), bool(call.get("is_case_sensitive"))
    if case not in ("LOWER", "UPPER", "NONE"):
        raise Unsupported(f"has the unknown case_change_action {case!r}")
    stage = Normalize(case, stopwords, is_sensitive, is_ascii=locale in ("C", "POSIX"))
    return [_staged(_documents(call), stage)]


@operator("Tokenizer", _ON_CLIENT, "com.microsoft", folds=False)
def tokenize(call: Call) -> list[Any]:
    x, given = _documents(call), {a.name: attribute_value(a) for a in call.node.attribute}
    if any(cell.is_tokenized for cell in x.cells):
        raise Unsupported("splits tokens again; use one tokenizer")
    separators = tuple(given.get("separators", ()))
    pattern = "" if separators else given["tokenexp"]
    if pattern == "." or separators == ("",):
        pattern, separators = "", ()
    stage = Tokenize(pattern, separators, max(given["mincharnum"], 1), bool(given["mark"]))
    try:
        stage.expressions  # noqa: B018
    except FileError as error:
        raise Unsupported(f"cannot run: {error}") from error
    padded = _staged(x, stage).changed(lambda c: replace(c, padding=given["pad_value"]), object)
    return [replace(padded, ids=np.repeat(x.ids[..., None], _TOKENS, axis=-1))]


@operator("TfIdfVectorizer", "Counts from the client; the server applies any weights", folds=False)
def count_tokens(call: Call) -> list[Any]:
    x, pool = _documents(call), call.get("pool_strings")
    rows, places = rows_of(x.ids), elements_of(x.ids).reshape(-1, x.shape[-1])
    if x.ndim > 2 or (rows != rows[..., :1]).any() or (places != places[0]).any():
        raise MixesRows
    cells = [x.cells[place] for place in places[0]]
    if len({(cell.source, cell.stages) for cell in cells}) > 1:
        raise Unsupported("counts the words of several inputs together; join them into one")
    if cells[0].is_tokenized:
        if len(x.cells) > 1 or len(cells) != _TOKENS:
            raise Unsupported("counts across several documents of a row; join them into one")
        if cells[0].padding in pool:
            _require_one_row(call, "counts the tokenizer's padding")
        cells = cells[:1]

    grams, indexes = _grams(pool, call.get("ngram_counts")), np.array(call.get("ngram_indexes"))
    lengths = range(call.get("min_gram_length"), call.get("max_gram_length") + 1)
    counted = sorted((g, i) for g, i in zip(grams, indexes, strict=False) if len(g) in lengths)
    size, mode = int(indexes.max()) + 1, call.get("mode")
    check_size((size,))
    step = TokenCounts(
        "",
        cells[0].source,
        np.array([cell.column for cell in cells]),
        cells[0].stages,
        tuple(gram for gram, _ in counted),
        np.array([index for _, index in counted], np.int64),
        size,
        call.get("max_skip_count"),
        "binary" if mode == "IDF" else "count",
    )
    weights = np.ones(size)
    if mode != "TF" and (given := call.get("weights")):
        weights[indexes] = given
        if (weights[indexes] != given).any():
            raise Unsupported("weighs two grams of one output differently")
    return [Counts(call.builder, np.dtype(np.float32), step, rows[..., 0], weights)]


def _grams(pool: list[str], starts: list[int]) -> list[tuple[str, ...]]:
    """The pool holds the tokens of all 1-grams, then those of all 2-grams, and so on."""
    ends = [*starts[1:], len(pool)]
    return [
        tuple(pool[at : at + length])
        for length, (start, end) in enumerate(zip(starts, ends, strict=True), 1)
        for at in range(start, end, length)
    ]
