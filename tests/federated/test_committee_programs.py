from math import log2, sqrt
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import hecompile
from hecompile import DivergenceError, FileError, OptionError, federated
from hecompile.cli import run
from hecompile.crypto.rlwe.threshold.sharing import total
from hecompile.federated import parcels
from hecompile.federated.messages import Signed, decode
from hecompile.federated.opening import SealedShare
from hecompile.frontend.onnx.sessions import session
from tests.support.training import linear_model, members_file, run_parties

ROOT = Path(__file__).parents[2]


def product_model():
    """It multiplies the inputs of two owners."""
    nodes = [
        helper.make_node("Mul", ["a", "b"], ["p"]),
        helper.make_node("MatMul", ["p", "w"], ["y"]),
    ]
    value = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        "product",
        [value(name, TensorProto.FLOAT, ["n", 3]) for name in "ab"],
        [value("y", TensorProto.FLOAT, ["n", 1])],
        [numpy_helper.from_array(np.float32([[1], [-2], [3]]), "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


class Deployment:
    def __init__(self, program):
        self.program, self.committee = program, federated.Committee(program)
        self.client = hecompile.Client(
            program.server_program.client_program, self.committee.public_key
        )
        self.server = program.server(self.committee.evaluation_key)
        self.terms = self.committee.members[0].program.terms

    def answer(self, rows):
        return self.server.run(self.client.encrypt(rows))

    def share(self, number, response, quorum):
        member, journal = self.committee.members[number], self.committee.journals[number]
        return member.share(response, [str(other) for other in quorum], journal)

    def summands(self, quorum, primes):
        members, journals = self.committee.members, self.committee.journals
        return [members[i].key_share(journals[i]).summand(quorum, primes) for i in quorum]

    def outputs(self, response):
        return list(self.committee.members[0].ciphertexts(next(iter(response.blocks))))

    def key_noise(self, rows):
        """For each output, the RMS noise, from two encryptions of the same rows."""
        noises = {}
        for (name, first), (_, second) in zip(
            *(self.outputs(self.answer(rows)) for _ in "12"), strict=True
        ):
            bodies, masks = (first - second).parts
            secret = total(self.summands(range(self.terms.threshold), masks.primes))
            noises[name] = sqrt(np.mean((bodies + masks * secret).floats() ** 2) / 2)
        return noises


@pytest.fixture(scope="module")
def images():
    return np.float32(np.load(ROOT / "examples/cryptonets/mnist_test.npz")["x"][:504] / 255)


@pytest.fixture(scope="module")
def lola(images):
    model = ROOT / "benchmarks/networks/lola.onnx"
    return Deployment(hecompile.compile(model, images[:500], committee=(3, 5)))


@pytest.fixture(scope="module")
def product():
    options = {"batch_size": 4, "committee": (2, 3), "batches_per_key": 100}
    return Deployment(hecompile.compile(product_model(), input_range=(-1, 1), **options))


def rows_of(count):
    a, b = np.float32(np.random.default_rng(0).uniform(-1, 1, (2, count, 3)))
    return {"a": a, "b": b}, (a * b) @ [[1], [-2], [3]]


@pytest.mark.slow
def test_lola_runs_under_a_key_of_three_of_five(lola, images):
    model, rows = onnx.load(ROOT / "benchmarks/networks/lola.onnx"), images[500:]
    (expected,) = session(model)(None, {model.graph.input[0].name: rows})

    found = lola.committee.decrypt(lola.answer(rows), quorum=[1, 3, 4])
    assert lola.program.report.is_proven
    assert np.sqrt(np.mean((found - expected) ** 2)) < 0.01 * expected.std()
    assert np.array_equal(found.argmax(axis=1), expected.argmax(axis=1))


def test_each_of_lolas_shares_is_flooded_for_forty_bits(lola, images):
    response, quorum = lola.answer(images[500:501]), [0, 2, 4]
    ((name, ciphertext),), receiver = lola.outputs(response), lola.committee.members[0]
    masks = ciphertext.parts[1]
    extremes = [np.ones_like(images[:1]), np.float32(images[1:2] > 0), images[:1]]
    noise = max(lola.key_noise(rows)[name] for rows in extremes)
    assert noise < lola.terms.noise[name]
    assert lola.terms.coefficients == 10_000 * len(masks) * masks.context.ring.degree

    for number, summand in zip(quorum, lola.summands(quorum, masks.primes), strict=True):
        (box,) = decode(
            decode(lola.share(number, response, quorum), Signed).record, SealedShare
        ).boxes
        content = receiver._identity.unseal(box)
        share = parcels.unpacked(masks.context, content, len(masks), masks.primes)
        flooding = (share - masks * summand).floats().std()
        bits = 2 * log2(flooding / (lola.terms.noise[name] * sqrt(12 * lola.terms.coefficients)))
        assert 39.95 < bits < 40.2


@pytest.mark.parametrize("batch_size", [1, 4096])
def test_the_noise_bound_holds_through_a_polynomial(batch_size):
    model = linear_model(2, 2, "Tanh")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([[1, 2], [3, -1]]), "v"))
    model.graph.node[1].output[0] = "h"
    model.graph.node.append(helper.make_node("MatMul", ["h", "v"], ["y"]))
    options = {"batch_size": batch_size, "committee": (2, 2), "task": "regression"}
    deployment = Deployment(hecompile.compile(model, input_range=(-1, 1), **options))
    rows = np.float32([[1, 1], [-1, 1], [1, -1], [-1, -1]])

    for name, noise in deployment.key_noise(np.resize(rows, (batch_size, 2))).items():
        assert noise < deployment.terms.noise[name]
    (expected,) = session(model)(None, {"x": rows})
    assert deployment.committee.decrypt(deployment.answer(rows)) == pytest.approx(
        expected, abs=0.15
    )


def test_two_owners_encrypt_and_the_receiver_learns_which_row_was_set_aside(product):
    rows, expected = rows_of(6)
    rows["b"][4] = 50
    response = product.server.run([product.client.encrypt({n: x}) for n, x in rows.items()])

    with pytest.raises(DivergenceError) as raised:
        product.committee.decrypt(response, [1, 2])
    assert list(raised.value.rows) == [4]
    found = np.delete(raised.value.outputs, 4, axis=0)
    assert found == pytest.approx(np.delete(expected, 4, axis=0), abs=0.03)


def test_a_member_repeats_its_share_and_gives_no_other(product):
    response = product.answer(rows_of(2)[0])
    assert product.share(1, response, [0, 1]) == product.share(1, response, [1, 0])
    with pytest.raises(federated.RefusalError):
        product.share(1, response, [1, 2])
    renamed = hecompile.Response(response.header, [{**b, "x": np.ones(1)} for b in response.blocks])
    with pytest.raises(federated.RefusalError, match="has been given"):
        product.share(1, renamed, [1, 2])


def test_only_the_receiver_with_a_whole_quorum_gets_answers(product):
    response, other = (product.answer(rows_of(2)[0]) for _ in range(2))
    shares, members = (
        [product.share(i, response, [1, 2]) for i in (1, 2)],
        product.committee.members,
    )
    with pytest.raises(OptionError, match="go to 0 alone"):
        members[1].results(response, shares)
    with pytest.raises(FileError, match="cannot be opened"):
        members[1]._identity.unseal(decode(decode(shares[0], Signed).record, SealedShare).boxes[0])
    with pytest.raises(FileError, match="works only with"):
        members[0].results(response, shares[:1])
    with pytest.raises(FileError, match="not for this response"):
        members[0].results(other, shares)


def test_a_key_decrypts_no_more_than_its_flooding_was_sized_for():
    program = hecompile.compile(product_model(), committee=(2, 2), batches_per_key=2)
    deployment, rows = Deployment(program), rows_of(1)[0]
    for _ in range(2):
        deployment.committee.decrypt(deployment.answer(rows))
    with pytest.raises(federated.RefusalError, match="make new keys"):
        deployment.committee.decrypt(deployment.answer(rows))


def test_a_program_without_room_is_refused():
    with pytest.raises(OptionError, match="again with --committee"):
        federated.Committee(hecompile.compile(product_model()))


@pytest.mark.parametrize(
    "options",
    [
        {"committee": (1, 3)},
        {"committee": (4, 3)},
        {"committee": 3},
        {"committee": (2, 3), "backend": "tfhe"},
        {"committee": (2, 3), "public_key": False},
        {"batches_per_key": 5},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(OptionError, match="committee"):
        hecompile.compile(product_model(), **options)


@pytest.mark.slow
def test_the_commands_make_keys_between_processes_and_decrypt(product, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    product.program.save("p")
    shared = (
        f"committee keygen p/client.hec --members {members_file(tmp_path, 'xy', 2)} --receiver y"
    )
    run_parties(
        tmp_path, f"{shared} -o keys", [f"{shared} --identity {n}.key -o {n}" for n in "xy"]
    )
    rows, expected = rows_of(3)
    np.savez("rows.npz", **rows)

    own = {n: f"p/client.hec response --key {n}/share.key --identity {n}.key" for n in "xy"}
    lines = [
        "encrypt p/client.hec rows.npz --key x/public.key -o request",
        "run p/server.hec request --key keys/evaluation.key -o response",
        *(f"committee share {own[n]} --quorum x,y -o {n}.share" for n in "xyx"),
        f"committee decrypt {own['y']} x.share y.share -o answers.npy",
    ]
    assert [run(line.split()) for line in lines] == [0] * len(lines)
    assert np.load("answers.npy") == pytest.approx(expected, abs=0.03)
    assert run(f"committee decrypt {own['x']} x.share y.share".split()) == 2
