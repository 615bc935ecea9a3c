import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from rich.console import Console

import hecompile
from hecompile.ir.graph import Add, Graph, Input
from hecompile.report.page import page
from hecompile.report.summary import summary
from hecompile.runtime.report import LayerReport
from tests.support.frontend import model
from tests.support.networks import normal, two_layers

STORED = Path(__file__).parents[1] / "runtime/stored/1/network"
HOSTILE = '"><script>go()</script>'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def program():
    source = two_layers("Tanh(h)", tail="Softmax")
    for node in source.graph.node:
        node.name = HOSTILE + node.op_type
    return hecompile.compile(source, normal(1000))


def printed(report):
    console = Console(width=200, record=True)
    console.print(summary(report))
    return console.export_text()


def test_the_summary_shows_layers_before_and_after(program):
    text = printed(program.report)

    assert re.search(r"Layers before +4: MatMul, Tanh, MatMul, Softmax", text)
    assert re.search(r"Layers after +\d: Linear, Polynomial \d+, Linear", text)
    assert f"{program.report.modulus_bits} bits" in text


def test_names_cannot_restyle_the_terminal(program):
    text = printed(replace(program.report, model_layers=("[red]a\x1b[2J",)))

    assert "[red]a\\x1b[2J" in text


def test_the_page_stands_alone_and_names_stay_text(program):
    parsed = Parsed(program.html)

    assert HOSTILE + "Tanh" in parsed.text
    assert not {"script", "link", "img"} & set(parsed.tags)
    assert not {"src", "href"} & parsed.attributes
    assert parsed.tags.count("polyline") == 3
    assert all(step.change in parsed.text for step in program.report.passes)


def test_the_page_stays_small_for_thousands_of_nodes(program):
    nodes = {"0": Input(shape=(1,))}
    for index in range(1, 5000):
        nodes[str(index)] = Add(str(index - 1), str(index // 2), shape=(1,), origin=(str(index),))
    graph = Graph(nodes, {"y": "4999"})
    layers = tuple(LayerReport(name, "Add", (name,), 1, 0, 0.001) for name in nodes)

    html = page(replace(program.report, layers=layers), graph, {}, graph, ())

    assert len(html) < 200_000
    assert "4,880 more nodes" in html


def test_the_summary_names_the_worst_class_column_and_row():
    report = hecompile.compile(two_layers("Mul(h, h)"), normal(1000)).report
    text = printed(report)

    assert re.search(r"Worst class +[\d.e-]+% of class \d gained or lost \(limit 5%\)", text)
    assert re.search(r"Worst column +an RMS error of .* in y\[\d\] \(limit 1%\)", text)
    assert re.search(r"Worst row +one row off by .* \(limit 25%\)", text)
    assert "Naming the task gives a cheaper program" in text


def test_the_summary_says_what_an_unproven_batch_risks(program):
    proven, risky = (replace(program.report, is_proven=p, batch_size=64) for p in (True, False))

    assert "not proven" not in printed(proven)
    assert "not proven" in printed(risky) and "--isolate" in printed(risky)
    assert "Naming the task" not in printed(proven)


def test_the_size_of_the_servers_file_is_reported(program, tmp_path):
    program.save(tmp_path)
    size = (tmp_path / "server.hec").stat().st_size

    assert program.report.server_bytes == hecompile.load(tmp_path).report.server_bytes == size
    assert f"server.hec {size / 1000:.1f} kB" in program.html


def test_an_absent_class_is_named():
    source = model("(float[N, 3] x) => (float[N, 3] y) { h = Mul(x, w) y = Softmax(h) }", w=(3,))
    source.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(np.float32([1.1, 1.2, 1.3]), "w")
    )

    notes = hecompile.compile(source, normal(1000, width=3) - [0, 0, 20]).report.notes

    assert any("class '2' for none" in note for note in notes)


def test_the_page_plots_the_program_against_the_model(program):
    against_model, errors = re.findall(r'class="dots" d="([^"]*)"', program.html)
    x, y = np.array(re.findall(r"M(\S+) (\S+?)h0", against_model), float).T

    assert len(x) == errors.count("M") > program.report.measured_rows
    assert np.corrcoef(x, y)[0, 1] < -0.99


def test_a_report_of_version_1_claims_nothing_new():
    report = hecompile.load(STORED).report

    assert (report.clauses, report.is_proven, report.values_per_key) == ((), False, None)
    assert report.server_bytes == (STORED / "server.hec").stat().st_size
    assert "earlier hecompile" in printed(report)


def test_an_alarm_is_one_layer(program):
    kinds = [layer.kind for layer in program.report.layers]

    assert kinds[3:] == ["Alarm"] * (not program.report.is_proven)
