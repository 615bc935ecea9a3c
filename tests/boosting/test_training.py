"""Training and scoring with both parties in one process, against XGBoost and onnxruntime."""

import os

import numpy as np
import pandas as pd
import pytest
import xgboost

from hecompile import boosting
from hecompile.boosting import alignment, gains, gradients
from hecompile.boosting.settings import ONE, Settings, Widths
from hecompile.crypto.twoparty.channel import ClosedError, LocalChannel, play_both
from hecompile.errors import FileError, InputError, OptionError
from tests.support.boosting import OURS, THEIRS, onnx_scores, people, tables
from tests.support.twoparty import Pair, RecordingChannel, joined, share

SMALL = {"trees": 3, "depth": 2, "bins": 8}


def xgboost_scores(frame, label, **settings):
    x = pd.get_dummies(frame[OURS + THEIRS], dummy_na=True).to_numpy(float)
    is_binary = label == "fails"
    y = (frame.fails == "yes").to_numpy(float) if is_binary else frame.cost - frame.cost.mean()
    settings |= {"objective": "binary:logistic" if is_binary else "reg:squarederror", "nthread": 1}
    rows = xgboost.DMatrix(x, y)
    found = xgboost.train(settings, rows, SMALL["trees"]).predict(rows).astype(float)
    return found if is_binary else found + frame.cost.mean()


@pytest.mark.parametrize(("label", "tolerance"), [("fails", 0.004), ("cost", 1.0)])
def test_the_model_is_xgboosts_and_merges_into_onnx(label, tolerance):
    frame = people(600)
    extra = {"learning_rate": 0.5, "reg_lambda": 2, "min_child_weight": 20}
    halves = boosting.train_together(*tables(frame, label), **SMALL | extra | {"depth": 3})
    scores = boosting.score_together(halves[0], frame, halves[1], frame[::-1]).values
    assert np.abs(scores - xgboost_scores(frame, label, max_depth=3, **extra)).max() < tolerance
    merged = boosting.merge(*halves[::-1]).SerializeToString()
    assert onnx_scores(merged, frame) == pytest.approx(scores, rel=2e-6)
    for ours, theirs in zip(halves[0].trees, halves[1].trees, strict=True):
        assert [s is None for s in ours.splits] == [s is not None for s in theirs.splits]
    assert set(halves[1].used_columns) == set(THEIRS) and halves[1].labels is None

    new = people(50, seed=1).assign(region=["unheard of", None] * 25)
    found = boosting.score_together(halves[1], new, halves[0], new[10:]).values
    assert np.isnan(found[:10]).all()
    assert found[10:] == pytest.approx(onnx_scores(merged, new)[10:], rel=2e-5)


@pytest.mark.parametrize("rows", [2, 1000, 2**24])
def test_weights_at_the_extremes_of_the_sums(rows):
    settings = Settings(learning_rate=1, reg_lambda=0, min_child_weight=0)
    widths = Widths.of(rows, settings)
    pairs = [(g, h) for g in (-rows, -1, 0, 0.3, rows) for h in (0, 0.01, 1, 0.43 * rows, rows)]
    totals = np.rint(np.array(pairs) * ONE).astype(np.int64)[:, None]

    def leaves(party, totals):
        names = np.zeros(1, np.uint64)
        choice = gains.choose(party, np.zeros_like(totals), totals, names, settings, widths)
        return gains.leaves(party, choice.weights, settings, widths)[1::2]

    found = joined(Pair().run(leaves, share(totals, widths.sums)), 64).astype(float) / ONE
    expected = np.clip(-totals[:, 0, 0] / (totals[:, 0, 1] + ONE / 256), -64, 64)
    assert found == pytest.approx(expected, rel=2e-4, abs=2e-4)


def test_gradients_follow_the_sigmoid_however_large_the_score():
    settings, scores = Settings(), np.append(np.linspace(-14, 14, 3000), [-1900, 1900])
    shares = share(np.rint(scores * ONE).astype(np.int64), settings.score_bits)
    found = Pair().run(
        lambda p, x: gradients.gradients(p, x, x * np.uint64(0), settings, 40), shares
    )
    p, hessians = joined(found, 40).astype(float).T / ONE
    expected = np.exp(-np.logaddexp(0, -scores))
    assert np.abs(p - expected).max() < 0.003
    assert (np.abs(p - expected) < 0.03 * np.minimum(expected, 1 - expected) + 4 / ONE).all()
    assert hessians.min() >= 0 and np.abs(hessians - p * (1 - p)).max() <= 1 / ONE


def test_message_sizes_depend_only_on_who_owns_each_split():
    def traffic(seed):
        rng = np.random.default_rng(seed)
        ids, x = np.arange(400), rng.integers(0, 2, (2, 400))
        other = rng.choice(["a", "b", ""], 400) if seed else rng.normal(size=400)
        first = {"id": ids, "y": (4 * x[0] + x[1]) * 10.0**seed, "a": x[0], "b": np.ones(400)}
        second = {"id": ids, "c": np.where(x[1], np.nan if seed else 5, 0), "d": other}
        ends = RecordingChannel.pair()
        halves = play_both(
            lambda c: boosting.train(boosting.read_table(first, id="id", label="y"), c, **SMALL),
            lambda c: boosting.train(boosting.read_table(second, id="id"), c),
            ends,
        )
        owners = [[split is None for split in tree.splits] for tree in halves[0].trees]
        assert owners == [[False, True, True]] * SMALL["trees"]
        return [list(map(len, end.received)) for end in ends]

    assert traffic(0) == traffic(1)


def test_alignment_across_messages_of_unequal_tables(monkeypatch):
    monkeypatch.setattr(alignment, "_PER_MESSAGE", 16)
    ours, theirs = [str(n) for n in range(0, 200, 2)], [str(n) for n in range(99, 0, -3)]
    first, second = play_both(
        lambda c: alignment.align(c, ours), lambda c: alignment.align(c, theirs)
    )
    assert (
        [ours[at] for at in first] == [theirs[at] for at in second] == sorted({*ours} & {*theirs})
    )


@pytest.mark.parametrize(
    ("change", "options", "error", "cause"),
    [
        (lambda frame: frame.assign(id=frame.id + "!"), {}, InputError, "no id in common"),
        (lambda frame: frame, {"depth": 5}, OptionError, "depth is 2 here and 5 there"),
    ],
)
def test_parties_that_do_not_fit_are_told_why(change, options, error, cause):
    frame = people(20)
    first, second = tables(frame)[0], tables(change(frame))[1]
    with pytest.raises(error, match=cause):
        play_both(
            lambda channel: boosting.train(first, channel, **SMALL),
            lambda channel: boosting.train(second, channel, **options),
        )


def test_bad_roles_and_settings_are_refused():
    first, second = tables(people(20))
    for pair, cause in [((first, first), "both parties have"), ((second, second), "neither")]:
        with pytest.raises(OptionError, match=cause):
            boosting.train_together(*pair)
    for settings in ({"depth": 0}, {"learning_rate": float("nan")}, {"gamma": 1}):
        with pytest.raises(OptionError, match=next(iter(settings))):
            boosting.train_together(first, second, **settings)


def test_labels_alone_train_and_halves_of_other_runs_do_not_mix(tmp_path):
    frame = people(60)
    pair = boosting.read_table(frame[["id", "fails"]], id="id", label="fails"), tables(frame)[1]
    one, other = (boosting.train_together(*pair, trees=1, depth=1, bins=4) for _ in range(2))
    with pytest.raises(FileError, match="different models"):
        boosting.score_together(one[0], frame, other[1], frame)
    with pytest.raises(FileError, match="same party's"):
        boosting.merge(one[0], one[0])
    one[1].save(tmp_path / "half")
    assert boosting.Half.load(tmp_path / "half") == one[1]
    assert os.stat(tmp_path / "half").st_mode & 0o077 == 0


@pytest.mark.parametrize("victim", [0, 1])
def test_a_broken_run_loses_only_the_tree_under_way(tmp_path, victim):
    frame, outputs = people(300), [tmp_path / "first", tmp_path / "second"]
    checkpoint = tmp_path / f"{outputs[victim].name}.checkpoint"

    class Failing(LocalChannel):
        frames_left = 50

        def put(self, frame):
            self.frames_left -= checkpoint.exists()
            if not self.frames_left:
                raise ClosedError("killed")
            super().put(frame)

    def train(frame, ends=None):
        roles = [
            lambda c, table=table, output=output: boosting.train(table, c, output=output, **SMALL)
            for table, output in zip(tables(frame), outputs, strict=True)
        ]
        return play_both(*roles, ends)

    ends = Failing.pair()
    ends[1 - victim].frames_left = 10**9
    with pytest.raises(ClosedError):
        train(frame, ends)
    (kept,) = boosting.Half.load(checkpoint).trees
    with pytest.raises(FileError, match="other rows or settings"):
        train(frame[1:])
    halves = train(frame)
    assert halves[victim].trees[0] == kept and sorted(tmp_path.iterdir()) == outputs
    scores = boosting.score_together(outputs[0], frame, outputs[1], frame).values
    assert np.abs(scores - xgboost_scores(frame, "fails", max_depth=2)).max() < 0.004
