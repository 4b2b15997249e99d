"""The statistics, on seeded simulated timings, and the command."""

import json

import numpy
import pytest
from scipy import signal, stats

from perf_scripts.results import inference
from perf_scripts.sweeps.ab import DEFAULT_REPEATS
from perf_scripts.sweeps.running import turns
from tests.helpers import call, recipe_of
from tests.runs import stored_run

TRIALS = 400


def simulated(random, order, change, drift, run_noise=0.01):
    """The timings of sides 0 and 1. Each run has its own luck, its steps are correlated, and the machine wanders."""
    sides, steps = ([], []), 15
    ramp = numpy.linspace(0, random.choice([-drift, drift]), len(order) * steps)
    wander = numpy.cumsum(random.normal(0, drift / 10 / numpy.sqrt(steps), len(ramp)))
    for side, machine in zip(order, (ramp + wander).reshape(-1, steps), strict=True):
        within = signal.lfilter([1], [1, -0.8], random.normal(0, 0.006, steps))
        sides[side].append(numpy.exp(machine + within + random.normal(0, run_noise)) * (1 + change * side))
    return sides


def share_called(verdicts, method, order, change, drift):
    random = numpy.random.default_rng(0)
    return numpy.mean([method(*simulated(random, order, change, drift)).verdict in verdicts for _ in range(TRIALS)])


IN_TURNS = [side for side, _ in turns([0, 1], DEFAULT_REPEATS)]
METHODS = {
    "in turns": (inference.paired, IN_TURNS, 0.05),
    "in turns, with much drift": (inference.paired, IN_TURNS, 0.3),
    "one side after the other": (inference.unpaired, sorted(IN_TURNS), 0),
    "one run against five": (inference.unpaired, [0] * 5 + [1], 0),
    "single runs": (lambda a, b: inference.single(a[0], b[0], noise=0.01), [0, 1], 0),
}


@pytest.mark.parametrize("name", METHODS)
def test_identical_settings_are_seldom_called_different(name):
    method, order, drift = METHODS[name]
    assert share_called(("faster", "slower"), method, order, 0, drift) <= 0.05


@pytest.mark.parametrize("name", ["in turns", "one side after the other"])
@pytest.mark.parametrize(("change", "verdict"), [(0.05, "slower"), (-0.05, "faster")])
def test_a_change_of_five_percent_is_found(name, change, verdict):
    method, order, drift = METHODS[name]
    assert share_called([verdict], method, order, change, drift) >= 0.9


def test_the_simulation_fools_a_test_that_takes_steps_as_independent():
    random = numpy.random.default_rng(0)
    trials = (map(numpy.concatenate, simulated(random, IN_TURNS, 0, 0.05)) for _ in range(100))
    assert numpy.mean([stats.ttest_ind(*sides).pvalue < 0.01 for sides in trials]) > 0.1


def test_the_intervals_are_scipys():
    a, b = [1.0, 1.1, 0.95, 1.02], [1.2, 1.21, 1.1, 1.3]
    tests = {
        inference.paired: stats.ttest_rel(numpy.log(b), numpy.log(a)),
        inference.unpaired: stats.ttest_ind(numpy.log(b), numpy.log(a), equal_var=False),
    }
    for method, test in tests.items():
        ratio = method([[each] for each in a], [[each] for each in b])
        assert [ratio.low, ratio.high] == pytest.approx(numpy.exp(test.confidence_interval(0.99)))


def side(folder, levels, swept=False, **details):
    for repeat, level in enumerate(levels, 1):
        label = {"name": folder.name, "sweep": "one", "repeat": repeat} if swept else None
        stored_run(folder, [5, *[level] * 3], label=label, **details)
    return folder


def test_a_comparison_shows_what_differs(tmp_path):
    a = side(tmp_path / "a", [1.0, 1.01, 0.99], environment={"packages": {"torch": "2.13"}})
    changed = {"recipe": recipe_of("llm", fsdp=True), "peak": 8 * 10**8, "loss": 2.5}
    b = side(tmp_path / "b", [0.8, 0.81, 0.79], environment={"packages": {"torch": "2.14"}}, **changed)
    stored_run(b, [1, 1], state="failed")
    outcome = call("compare", a, b, "--json")
    found = outcome.json
    assert (outcome.status, found["verdict"], found["losses_agree"], found["b"]["left_out"]) == (0, "faster", False, 1)
    assert (found["ratio"]["value"], found["memory_ratio"]) == pytest.approx((0.8, 0.8), abs=1e-3)
    assert found["differences"]["plan"]["fsdp"] == [False, True]
    assert found["differences"]["environment"] == {"torch": ["2.13", "2.14"]}
    assert f"verdict (CPU): {b} is faster than {a}" in outcome.stderr and "fsdp: off -> on" in outcome.stderr


def test_runs_that_took_turns_are_paired(tmp_path):
    drifting = [1.0, 1.2, 1.4, 1.6]
    for swept, verdict in [(True, "slower"), (False, "no detectable difference")]:
        a = side(tmp_path / f"a{swept}", drifting, swept)
        b = side(tmp_path / f"b{swept}", [1.05 * each + 0.001 for each in drifting], swept)
        assert call("compare", a, b, "--json").json["verdict"] == verdict


def test_single_runs_say_what_they_assume(tmp_path):
    a, b = side(tmp_path / "a", [1.0]), side(tmp_path / "b", [1.1])
    assert "10% of noise between runs assumed" in call("compare", a, b).stdout
    verdicts = [call("compare", a, b, *more, "--json").json["verdict"] for more in ([], ["--noise", "1%"])]
    assert verdicts == ["no detectable difference", "slower"]


def test_batches_of_different_sizes_compare_by_the_sample(tmp_path):
    b = side(tmp_path / "b", [1.5, 1.51], recipe=recipe_of("llm", global_batch_size=8))
    found = call("compare", side(tmp_path / "a", [1, 1.01]), b, "--json").json
    assert (found["verdict"], found["losses_agree"]) == ("faster", None)


@pytest.mark.parametrize(
    ("levels", "details", "worse"),
    [
        ([1.1, 1.101], {}, ["time"]),
        ([1.03, 1.031], {}, []),
        ([0.5, 0.501], {"peak": 2 * 10**9}, ["memory"]),
        ([1, 1.001], {"loss": 3}, ["loss"]),
    ],
)
def test_a_threshold_makes_a_gate(tmp_path, levels, details, worse):
    a, b = side(tmp_path / "a", [1, 1.001]), side(tmp_path / "b", levels, **details)
    outcome = call("compare", a, b, "--threshold", 5, "--json")
    assert (outcome.status, outcome.json["regressions"]) == (int(bool(worse)), worse)
    assert call("compare", a, b).status == 0


def test_what_cannot_be_compared_is_refused(tmp_path):
    a, mixed = side(tmp_path / "a", [1, 1]), side(tmp_path / "mixed", [1])
    side(mixed, [1], recipe=recipe_of("llm", fsdp=True))
    failed = side(tmp_path / "failed", [1], state="failed")
    for arguments in ([mixed], [failed], [a, "--noise", 1], [a, "--threshold", "nan"], [tmp_path / "none"]):
        outcome = call("compare", a, *arguments)
        assert outcome.status == 2 and "fix: " in outcome.stderr


def test_packed_steps_are_judged_by_their_samples(tmp_path):
    padded, packed = (
        stored_run(tmp_path, [seconds] * 12, samples=count, tokens=9 * count) for seconds, count in ((1, 4), (2, 80))
    )
    assert call("compare", padded.path, packed.path, "--json").json["ratio"]["value"] == pytest.approx(0.1)
    (found,) = json.loads(call("report", packed.path, "--format", "json").stdout)["runs"]
    assert (found["samples_per_second"], found["tokens_per_second"], found["tflops_per_device"]) == (40, 360, None)


def test_the_gate_goes_by_validation_loss_where_it_compares(tmp_path, text):
    def validated(loss, val_loss, **options):
        recipe = recipe_of("llm", data=text, **{"val_fraction": 0.2} | options)
        return stored_run(tmp_path, [1] * 12, recipe, loss=loss, val_loss=val_loss).path

    first, better = validated(2, 2.0), validated(3, 1.5, lr=0.01)
    assert call("compare", first, better, "--threshold", 5, "--json").json["regressions"] == []
    assert call("compare", better, first, "--threshold", 5, "--json").json["regressions"] == ["validation loss"]
    assert "2.0000 -> 1.5000, not comparable" in call("compare", first, validated(2, 1.5, val_fraction=0.5)).stdout
    assert "--val-fraction 0.2" in call("report", first, "--format", "html").stdout
