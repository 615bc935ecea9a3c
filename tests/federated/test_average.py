"""`federated.average`, against numpy."""

import re
from math import prod
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, stats

import hecompile
from hecompile import federated
from hecompile.federated.averaging import privacy, screening
from hecompile.federated.averaging.plan import Plan
from hecompile.federated.averaging.records import Hello
from hecompile.federated.averaging.rules import Rules
from hecompile.federated.members import Identity
from hecompile.federated.messages import Signed, encode
from tests.support.federated import updates


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_the_defaults_give_the_mean_at_any_magnitude(size):
    values = updates(10, 9000).reshape(10, 90, 100) * size
    result = federated.average(list(values), threshold=7)
    np.testing.assert_allclose(result.mean, values.mean(axis=0), rtol=0, atol=1e-8 * size)
    assert result.rejected == result.clipped == []


def test_the_sum_is_exact():
    units = np.random.default_rng(0).integers(-(2**20), 2**20, (4, 5000))
    result = federated.average(units / 2**28, clip=1.0)
    assert np.array_equal(result.mean * 2**30, units.sum(axis=0))


def test_example_counts_weigh_the_updates_up_to_their_cap():
    values, counts = updates(4), np.array([1, 30, 200, 1_000_000])
    for cap in ({}, {"max_weight": 100}):
        result = federated.average(values, 3, weights=counts, clip=1.0, **cap)
        capped = np.minimum(counts, cap.get("max_weight", np.inf))
        np.testing.assert_allclose(result.mean, np.average(values, 0, capped), rtol=0, atol=1e-8)
        assert not result.rejected


def test_an_owner_clips_its_update_and_one_who_does_not_is_rejected():
    values = updates(6)
    values[[1, 4]] *= 5
    result = federated.average(values, 3, clip=1.0, unclipped=[4])
    values[1] /= np.linalg.norm(values[1])
    assert (result.clipped, result.rejected) == ([1], [4])
    np.testing.assert_allclose(result.mean, np.delete(values, 4, 0).mean(0), rtol=0, atol=1e-8)


def test_multi_krum_rejects_updates_of_an_ordinary_size_that_point_elsewhere():
    values = 0.3 * updates(10) + updates(1, seed=1)
    values[[0, 6]] *= -1
    result = federated.average(values, threshold=7, clip=1.0, defence="multi-krum", attackers=2)
    assert result.rejected == [0, 6]
    np.testing.assert_allclose(result.mean, np.delete(values, [0, 6], 0).mean(0), atol=1e-8)


def test_many_long_updates_are_each_judged_on_every_value():
    values = updates(14, 17 * 4096 + 5)
    values[2, 0] = values[13, -1] = 5
    assert federated.average(values, 3, clip=1.0, unclipped=[2, 13]).rejected == [2, 13]


def test_multi_krum_scores_by_the_nearest_neighbours():
    points = np.array([0, 1, 2, 3, 4, 50, 50.5])[:, None]  # The last two vouch for each other.
    assert screening.multi_krum(points, 2) == [5, 6]


def test_the_projections_entries_have_odds_of_one_two_one():
    first, other = (screening.vectors(bytes(32), slice(0, 8), group) for group in (0, 1))
    counts = np.bincount(first.ravel().astype(int) + 1)
    assert stats.chisquare(counts, first.size * np.array([0.25, 0.5, 0.25])).pvalue > 1e-3
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


def test_the_noise_is_enough_for_the_exact_gaussian_mechanism_and_little_more():
    def delta(multiplier):  # Balle and Wang (2018), for a hundred rounds
        mu = 10 / multiplier
        return stats.norm.cdf(mu / 2 - 8 / mu) - np.exp(8) * stats.norm.cdf(-mu / 2 - 8 / mu)

    least = optimize.brentq(lambda multiplier: delta(multiplier) - 1e-5, 1, 100)
    assert least < privacy.noise_multiplier(8, 1e-5, 100) < 1.1 * least


def test_each_of_the_quorum_adds_the_whole_noise():
    values = updates(5, 4000)
    result = federated.average(values, 3, clip=2.0, epsilon=8, delta=1e-5, rounds=100)
    expected = privacy.noise_multiplier(8, 1e-5, 100) * 2.0 * np.sqrt(3) / 5
    assert result.noise == pytest.approx(expected) and not result.rejected
    assert np.std(result.mean - values.mean(axis=0)) == pytest.approx(expected, rel=0.07)


def test_short_updates_are_screened_only_on_request():
    values = updates(3, 10)
    with pytest.raises(hecompile.OptionError, match="reveal_to_auditor"):
        federated.average(values)
    for choice in ({"defence": None}, {"reveal_to_auditor": True}):
        np.testing.assert_allclose(
            federated.average(values, **choice).mean, values.mean(0), atol=1e-8
        )


def test_too_few_accepted_updates_open_no_sum():
    with pytest.raises(federated.RoundError, match=r"(?s)no sum was opened.*0 was rejected"):
        federated.average(updates(3) * [[9], [1], [1]], clip=1.0, unclipped=[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1}, "from 2 to the 5"),
        ({"threshold": 6}, "from 2 to the 5"),
        ({"clip": 0}, "positive"),
        ({"clip": float("nan")}, "positive"),
        ({"defence": "median"}, "'norm', 'multi-krum' or None"),
        ({"defense": None}, "unknown field `defense`"),
        ({"attackers": 1}, "go together"),
        ({"defence": "multi-krum", "attackers": 2}, "needs 7 members"),
        ({"epsilon": 1}, "needs a clip"),
        ({"epsilon": 1, "clip": 1, "delta": 0}, "delta"),
        ({"epsilon": 1, "clip": 1, "defence": "multi-krum", "attackers": 1}, "does not cover"),
        ({"weights": [1, 2]}, "2 weights"),
        ({"weights": [1, 1, 0, 1, 1]}, "update 2.*positive"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(hecompile.Error, match=message):
        federated.average(updates(), **options)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "3 or more"),
        (updates(2), "3 or more"),
        ([*updates(2), np.zeros(7)], "update 2 has the shape"),
        ([*updates(2), np.full(1500, np.nan)], "update 2.*NaN"),
        ([["a"]] * 3, "real numbers"),
        ([[np.zeros(2), np.zeros(3)]] * 3, "one array"),
    ],
)
def test_bad_updates_are_named(values, message):
    with pytest.raises(hecompile.Error, match=message):
        federated.average(values)


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs/federated.md").read_text()
    code = re.search(r"(?s)```python\n(.*?)```", page)[1]
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize(
    ("members", "parameters", "limbs"), [(10, 10**7, 2), (100, 10**6, 2), (1000, 2**27, 3)]
)
def test_every_size_up_to_the_limits_has_room_for_an_exact_sum(members, parameters, limbs):
    rules, roster = Rules.of(members, {"clip": 1.0}), []
    for name in map(str, range(members)):
        own = Identity()
        hello = Hello(own.public, own.public, parameters, bytes(32), 1, None)
        roster.append(Signed.by(own, name, encode(rules), hello))
    plan = Plan(rules, roster)
    noise = rules.threshold * plan.sum_flooding.largest + 10 * plan.sum_flooding.noise
    assert noise < 2**plan.scale_bits / 2 and plan.unit_bits >= 24 and len(plan.primes) == limbs
    assert members << plan.unit_bits + plan.scale_bits < prod(plan.primes) // 2
