"""Pipelines on text compile from the table that they were trained on, and answer as they do."""

import numpy as np
import pytest
from skl2onnx.common.data_types import StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

import hecompile
from hecompile.runtime.io.readers import read_rows
from tests.support.text import applicants, exported, reviews

TEXT, NUMBERS = ["Home", "Job type"], ["Income", "Age"]


def pipeline_of(encoder, model):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    return make_pipeline(make_column_transformer((encoder, TEXT), (numbers, NUMBERS)), model)


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        MLPClassifier((4,), "tanh", solver="lbfgs", alpha=1, max_iter=50, random_state=0),
        GradientBoostingClassifier(n_estimators=4, max_depth=2, learning_rate=0.5),
    ],
    ids=["linear", "network", "trees"],
)
def test_a_table_with_a_label_gaps_and_unknown_words(model, tmp_path):
    table, labels = applicants(700)
    pipeline = pipeline_of(OneHotEncoder(handle_unknown="ignore"), model)
    onnx_model = exported(pipeline, table[:600], labels[:600])
    table = table.assign(label=labels, id="x").iloc[:, ::-1]
    table.loc[600:605, "Home"] = "houseboat"
    table[:600].to_csv(tmp_path / "train.csv")
    table[600:].to_csv(tmp_path / "new.csv", sep=";", decimal=",", na_rep="NA")

    program = hecompile.compile(onnx_model, tmp_path / "train.csv")
    expected = pipeline.predict_proba(table[600:])
    for rows in (table[600:], read_rows(tmp_path / "new.csv", program.interface.inputs)):
        np.testing.assert_allclose(
            program.simulate(rows)["output_probability"], expected, atol=0.04
        )


def test_a_word_that_the_model_refuses_costs_only_its_row():
    table, labels = applicants(400)
    pipeline = pipeline_of(OneHotEncoder(), LogisticRegression())
    program = hecompile.compile(
        exported(pipeline, table.assign(id="x"), labels), table, batch_size=8
    )
    rows = table[:8].astype(object)
    expected = pipeline.predict_proba(rows)
    rows.loc[2, "Job type"], rows.loc[5, "Age"], expected[[2, 5]] = "pirate", "old", np.nan
    with pytest.raises(hecompile.DivergenceError, match=r"(?s)'pirate'.*'old'") as raised:
        program.predict(rows, threads=1)
    assert raised.value.rows == [2, 5]
    np.testing.assert_allclose(raised.value.outputs["output_probability"], expected, atol=0.02)


def test_categories_need_no_calibration():
    table, labels = applicants(300)
    table = table[TEXT].fillna("")
    pipeline = make_pipeline(TargetEncoder(), LogisticRegression())
    program = hecompile.compile(exported(pipeline, table, labels))
    found = program.simulate(table)["output_probability"]
    np.testing.assert_allclose(found, pipeline.predict_proba(table), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("vectorizer", [TfidfVectorizer, CountVectorizer])
@pytest.mark.parametrize("is_calibrated", [True, False])
def test_documents(vectorizer, is_calibrated):
    texts, labels = reviews(400)
    pipeline = make_pipeline(vectorizer(token_pattern="[a-z]+"), LogisticRegression(C=0.3))
    model = exported(pipeline, texts, labels, initial_types=[("text", StringTensorType([None, 1]))])
    program = hecompile.compile(model, texts if is_calibrated else None, batch_size=4)
    documents = ["A good, GOOD film", "", "nothing known", "dull plot " * 20]
    found = program.predict(documents, threads=1)["output_probability"]
    np.testing.assert_allclose(found, pipeline.predict_proba(documents), atol=0.02)
    assert program.report.is_proven
