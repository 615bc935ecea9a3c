import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from rich.console import Console

import hecompile
from hecompile.ir.graph import Add, Graph, Input
from hecompile.report.page import page
from hecompile.report.summary import summary
from hecompile.runtime.report import LayerReport
from tests.support.networks import normal, two_layers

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
    assert re.search(r"Layers after +3: Linear, Polynomial \d+, Linear", text)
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
