"""Encoders, imputers and vectorizers on text give what onnxruntime gives."""

import numpy as np
import onnx
import onnx.parser
import pytest
from skl2onnx.common.data_types import StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder

from hecompile import ModelError
from hecompile.frontend import import_model
from hecompile.ir.interpreter import evaluate
from hecompile.runtime.formats.records import restore, store
from hecompile.runtime.interface.steps import Interface
from tests.support.text import applicants, exported, reviews

TEXT = ["Home", "Job type"]
DOCUMENT = {"initial_types": [("text", StringTensorType([None, 1]))]}
ODD = ["", "?!", "İstanbul ß ΟΔΟΣ CAFÉ", "good " * 500, "a\tb\x00good #", "不错 good bad film"]


def assert_matches(model, rows):
    imported = import_model(model)
    interface = restore(Interface, store(imported.interface))
    rows = {s.name: np.reshape(rows[s.name], (-1, *s.shape)) for s in interface.inputs}
    encoded = interface.encode(rows)
    got, expected = interface.finish(evaluate(imported.graph, encoded)), imported.reference(rows)
    for name, value in expected.items():
        assert np.ptp(value) > 0
        np.testing.assert_allclose(got[name], value, 1e-4, 1e-5)
    return interface


def ordinal(**options):
    return OrdinalEncoder(handle_unknown="use_encoded_value", **options)


ENCODERS = {
    "one-hot": [OneHotEncoder(handle_unknown="ignore")],
    "one-hot less one": [OneHotEncoder(handle_unknown="ignore", drop="first")],
    "imputed one-hot": [
        SimpleImputer(missing_values="", strategy="most_frequent"),
        OneHotEncoder(handle_unknown="ignore"),
    ],
    "constant for a gap": [
        SimpleImputer(missing_values="", strategy="constant", fill_value="gap"),
        ordinal(unknown_value=9),
    ],
    "ordinal": [ordinal(unknown_value=-1), StandardScaler()],
    "rare ones pooled": [OrdinalEncoder(min_frequency=40)],
    "imputed ordinal": [ordinal(unknown_value=np.nan), SimpleImputer()],
    "ordinal, then one-hot": [ordinal(unknown_value=9), OneHotEncoder(handle_unknown="ignore")],
    "target": [TargetEncoder()],
}


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_on_known_unknown_and_missing_words(name):
    table, labels = applicants(300)
    table = table[TEXT].fillna("")
    columns = make_column_transformer((make_pipeline(*ENCODERS[name]), TEXT))
    model = exported(make_pipeline(columns, Ridge()), table, labels)
    table.iloc[:4, 0], table.iloc[2:6, 1] = ["boat", "RENT", "gap", " rent"], ["", "7", "x", "rent"]
    assert_matches(model, {"Home": table["Home"].to_numpy(), "Job_type": table[TEXT[1]].to_numpy()})


def test_several_text_columns_in_one_input():
    table, labels = applicants(200)
    rows = table[TEXT].fillna("").to_numpy(object)
    pipeline = make_pipeline(OneHotEncoder(), Ridge())
    model = exported(pipeline, rows, labels, initial_types=[("x", StringTensorType([None, 2]))])
    (spec,) = assert_matches(model, {"x": rows}).inputs
    assert spec.vocabularies[1].words == ("007", "fixed", "freelance")


@pytest.mark.parametrize(
    ("vectorizer", "options"),
    [
        (TfidfVectorizer(), {}),
        (TfidfVectorizer(ngram_range=(1, 3), stop_words=["the"], norm="l1"), {}),
        (TfidfVectorizer(sublinear_tf=True, lowercase=False), {}),
        (TfidfVectorizer(use_idf=False, binary=True), {}),
        (TfidfVectorizer(norm=None, token_pattern=r"\b\w\w+\b|g|go|good film"), {}),
        (CountVectorizer(ngram_range=(2, 2)), {}),
        (CountVectorizer(analyzer="char", ngram_range=(1, 2), binary=True), {}),
        (CountVectorizer(), {"separators": [" ", "[.,\n]+"]}),
    ],
    ids=repr,
)
def test_vectorizers(vectorizer, options):
    texts, labels = reviews(80)
    pipeline = make_pipeline(vectorizer, Ridge())
    options = {"options": {type(vectorizer): options}} if options else {}
    assert_matches(
        exported(pipeline, texts, labels, **DOCUMENT, **options), {"text": [*texts, *ODD]}
    )


def parsed(inputs, nodes):
    return onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19, "ai.onnx.ml": 2, "com.microsoft": 1]>\n'
        f"g ({inputs}) => (float[N, ?] y) {{ {nodes} }}"
    )


POOL = """pool_strings=["a", "b", "\x02", "a", "b", "b", "a", "\x02", "a"], ngram_counts=[0, 3],
    ngram_indexes=[5, 1, 2, 0, 4, 3], weights=[1.5, 2.0, 3.0, 4.0, 5.0, 6.0], max_gram_length=2"""


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("least", "skip"), [(1, 0), (1, 2), (2, 1)])
def test_weights_and_skipped_tokens(mode, least, skip):
    model = parsed(
        "string[N, 6] x",
        f'y = TfIdfVectorizer<{POOL}, mode="{mode}", min_gram_length={least}, '
        f"max_skip_count={skip}>(x)",
    )
    assert_matches(
        model, {"x": np.random.default_rng(0).choice(list("abc"), (40, 6)).astype(object)}
    )


@pytest.mark.parametrize(
    "splitting", ['tokenexp="[ab]|cc"', 'separators=["c+", "A"]', 'separators=[""]']
)
def test_stop_words_among_marked_tokens(splitting):
    model = parsed(
        "string[1] x",
        f"""t = com.microsoft.Tokenizer<mark=1, mincharnum=1, pad_value="#", {splitting}>(x)
        n = StringNormalizer<stopwords=["CC", "C"], case_change_action="LOWER">(t)
        y = TfIdfVectorizer<{POOL}, mode="TF", min_gram_length=1, max_skip_count=0>(n)""",
    )
    rng = np.random.default_rng(0)
    assert_matches(model, {"x": ["ac" + "".join(rng.choice(list("abcA"), 9)) for _ in range(20)]})


def test_words_index_an_embedding_and_are_compared():
    model = parsed(
        "string[N, 3] x",
        """ids = ai.onnx.ml.LabelEncoder<keys_strings=["b", "a"], values_int64s=[1, 2],
            default_int64=0>(x)
        table = Constant<value=float[3] {0.25, -1.5, 4.0}>()
        word = Constant<value=string {"c"}>()
        embedded = Gather(table, ids)
        same = Equal(x, word)
        flags = Cast<to=1>(same)
        y = Add(embedded, flags)""",
    )
    rows = np.random.default_rng(0).choice(list("abcd"), (30, 3)).astype(object)
    assert len(assert_matches(model, {"x": rows}).head) == 2


def test_the_client_learns_words_in_alphabetical_order_and_no_weight():
    table, labels = applicants(300)
    table["note"] = reviews(300)[0]
    columns = make_column_transformer(
        (TargetEncoder(), ["Job type"]),
        (ordinal(categories=[["rent", "owner"]], unknown_value=2), ["Home"]),
        (TfidfVectorizer(), "note"),
    )
    table = table[[*TEXT, "note"]].fillna("")
    interface = import_model(exported(make_pipeline(columns, Ridge()), table, labels)).interface
    assert interface.inputs[0].vocabularies[0].words == ("owner", "rent")
    stored = store(interface)
    assert all(array.dtype.kind == "i" for array in stored.arrays.values())

    def leaves(value):
        value = list(value.values()) if isinstance(value, dict) else value
        return [x for v in value for x in leaves(v)] if isinstance(value, list | tuple) else [value]

    assert not any(isinstance(leaf, float) for leaf in leaves(stored.meta))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Cast<to=1>(x)", "declare that input as numbers"),
        (
            't = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="#", tokenexp="(?=a)">'
            "(x)\n"
            f'y = TfIdfVectorizer<{POOL}, mode="TF", min_gram_length=1, max_skip_count=0>(t)',
            "not valid RE2",
        ),
        ("y = Identity(x)", "must first pass an encoder"),
    ],
)
def test_refusals_name_their_cause(nodes, message):
    with pytest.raises(ModelError, match=message):
        import_model(parsed("string[N] x", nodes))
