"""Two settings side by side: what differs, and what that did to time, memory and loss."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, median
from typing import Any

from perf_scripts.results import inference
from perf_scripts.results.figures import figures_of
from perf_scripts.results.runs import FINISHED, Run
from perf_scripts.results.text import aligned, printable
from recipes.api.recipe import Recipe
from recipes.spec.devices import size
from recipes.spec.faults import plural, refusal, some

# Assumed between single runs, where there are no repeats to measure it.
CPU_NOISE, GPU_NOISE = 0.10, 0.02
# How far rounding moves the loss of a short run.
LOSS_TOLERANCE = {"fp32": 0.001, "bf16": 0.02, "fp8": 0.05}
OF_TRAINING_ALONE = ("pack", "caption_dropout", "loader_processes", "data_check")
# What is read back from a run and is no measurement.
IN_EFFECT = ("device", "backend", "transformer_engine", "fsdp", "fsdp_double_buffer", "nccl_ub", "allocator")


@dataclass(frozen=True)
class Side:
    name: str
    runs: Sequence[Run]  # finished, timed and of one plan
    recipe: Recipe
    left_out: int

    @classmethod
    def of(cls, name: str, runs: Sequence[Run]) -> "Side":
        usable = [run for run in runs if run.state in FINISHED and run.timed]
        if not usable or not usable[0].recipe:
            states = some(sorted({run.state for run in runs}))
            message = f"{name} has no finished run with steps past warm-up ({states})"
            raise refusal("compare", message, "run it to its end, with --max-steps 20 or more")
        if len({run.recipe.values for run in usable if run.recipe}) > 1:
            raise refusal("compare", f"{name} holds runs of different plans", "name one run, or one cell of a sweep")
        return cls(name, usable, usable[0].recipe, len(runs) - len(usable))

    @property
    def step_seconds(self) -> float:
        return median(median(step["seconds"] for step in run.timed) for run in self.runs)

    @property
    def peak_bytes(self) -> float | None:
        peaks = [peak for run in self.runs if (peak := figures_of(run).peak_bytes)]
        return median(peaks) if peaks else None

    @property
    def val_loss(self) -> float | None:
        """The last validation loss, as the median of the runs."""
        found = [loss for run in self.runs if (loss := figures_of(run).val_loss) is not None]
        return median(found) if found else None

    def timings(self, runs: Sequence[Run] | None = None) -> list[list[float]]:
        """Each run's step times, divided by its samples, so that batches of different sizes compare."""
        batch = self.recipe.batch.global_batch_size
        return [[step["seconds"] / step.get("samples", batch) for step in run.timed] for run in runs or self.runs]

    def losses(self) -> dict[int, float]:
        by_step: dict[int, list[float]] = {}
        for step in (step for run in self.runs for step in run.steps):
            by_step.setdefault(step["step"], []).append(step["loss"])
        return {step: fmean(losses) for step, losses in by_step.items()}


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    ratio: inference.Ratio
    method: str

    @property
    def device(self) -> str:
        return " and ".join(dict.fromkeys(str(side.runs[0].device) for side in (self.a, self.b)))

    @property
    def differences(self) -> dict[str, dict[str, list[Any]]]:
        a, b = (_facts(side) for side in (self.a, self.b))
        return {part: differing(a[part], b[part]) for part in a}

    @property
    def memory_ratio(self) -> float | None:
        before, after = self.a.peak_bytes, self.b.peak_bytes
        return after / before if before and after else None

    @property
    def loss_difference(self) -> float | None:
        """The largest relative difference in loss at any step.

        None unless both sides saw the same samples with the same model.
        """
        a, b = self.a.losses(), self.b.losses()
        if _course(self.a.recipe) != _course(self.b.recipe) or not a.keys() & b.keys():
            return None
        return max(abs(b[step] - a[step]) / max(abs(a[step]), 1e-12) for step in a.keys() & b.keys())

    @property
    def losses_agree(self) -> bool | None:
        tolerance = max(LOSS_TOLERANCE[side.recipe.training.precision] for side in (self.a, self.b))
        return None if self.loss_difference is None else self.loss_difference <= tolerance

    @property
    def val_loss_ratio(self) -> float | None:
        """None unless both sides were validated on the same samples, with the same kind of loss."""
        before, after = self.a.val_loss, self.b.val_loss
        return after / before if before and after and _held_out(self.a.recipe) == _held_out(self.b.recipe) else None

    def regressions(self, threshold: float) -> list[str]:
        """Which of time, memory and loss are worse in B by more than this share. A slowdown must also be detectable."""
        changes = {
            "time": self.ratio.value - 1 if self.ratio.verdict == inference.SLOWER else 0,
            "memory": (self.memory_ratio or 1) - 1,
            "loss": 0 if self.losses_agree else self.loss_difference or 0,
        }
        if self.val_loss_ratio:  # which tells whether training that went otherwise went worse
            changes |= {"loss": 0, "validation loss": self.val_loss_ratio - 1}
        return [name for name, change in changes.items() if change > threshold]

    def as_json(self) -> dict[str, Any]:
        sides = {
            key: {"name": side.name, "runs": [str(run.path) for run in side.runs], "left_out": side.left_out}
            | {"step_seconds": side.step_seconds, "peak_bytes": side.peak_bytes, "val_loss": side.val_loss}
            for key, side in {"a": self.a, "b": self.b}.items()
        }
        facts = ("method", "device", "differences", "memory_ratio", "loss_difference", "losses_agree", "val_loss_ratio")
        found = {name: getattr(self, name) for name in facts}
        return {**sides, "verdict": self.ratio.verdict, "ratio": asdict(self.ratio), **found}

    def __str__(self) -> str:
        return "\n".join([*aligned(list(self._rows()), indent="  "), "", self.verdict])

    @property
    def interval(self) -> str:
        return f"{self.ratio.low:.3f} to {self.ratio.high:.3f}"

    @property
    def verdict(self) -> str:
        a, b, ratio = printable(self.a.name), printable(self.b.name), self.ratio
        found = f"{b} is {ratio.verdict} than {a}"
        if ratio.verdict == inference.SAME:
            found = f"{ratio.verdict} between {b} and {a}"
        return f"verdict ({self.device}): {found}"

    def _rows(self) -> Iterator[list[str]]:
        a, b, ratio = self.a, self.b, self.ratio
        for key, side in {"A": a, "B": b}.items():
            left_out = f", without {side.left_out} that did not finish" if side.left_out else ""
            yield [key, f"{side.name}: {plural(len(side.runs), 'run')}{left_out}"]
        for part, changes in self.differences.items():
            lines = [f"{name}: {_shown(before)} -> {_shown(after)}" for name, (before, after) in changes.items()]
            yield from (["" if n else part, line] for n, line in enumerate(lines or ["the same"]))
        yield ["step time", f"{a.step_seconds:.4g} s -> {b.step_seconds:.4g} s, on {self.device}"]
        yield ["B over A", f"{ratio.value:.3f} of the time for a sample; {self.interval} at {ratio.confidence:.0%}"]
        yield ["method", self.method]
        if a.peak_bytes and b.peak_bytes:
            yield [
                "peak memory",
                f"{size(a.peak_bytes)} -> {size(b.peak_bytes)}, {b.peak_bytes / a.peak_bytes - 1:+.1%}",
            ]
        if a.val_loss is not None and b.val_loss is not None:
            change = (
                f"{self.val_loss_ratio - 1:+.1%}" if self.val_loss_ratio else "not comparable: it is measured otherwise"
            )
            yield ["validation loss", f"{a.val_loss:.4f} -> {b.val_loss:.4f}, {change}"]
        if self.loss_difference is None:
            yield ["losses", "not comparable: the model, data, seed, batch or steps differ"]
        elif not self.loss_difference:
            yield ["losses", "agree; they are equal at every step"]
        else:
            word = "agree" if self.losses_agree else "DIFFER"
            yield ["losses", f"{word}; at most {self.loss_difference:.1e} apart, relatively, at any step"]


def compare(a: Side, b: Side, noise: float | None = None, confidence: float = inference.CONFIDENCE) -> Comparison:
    inference.require_scipy()
    if len(a.runs) == len(b.runs) == 1:
        on_cpu = a.recipe.hardware.is_cpu or b.recipe.hardware.is_cpu
        noise = noise if noise is not None else CPU_NOISE if on_cpu else GPU_NOISE
        ratio = inference.single(a.timings()[0], b.timings()[0], noise, confidence)
        method = f"one run each, with {100 * noise:g}% of noise between runs assumed; repeats would measure it"
        return Comparison(a, b, ratio, method)
    if noise is not None:
        raise refusal("compare", "--noise has no effect: these repeats measure the noise", "drop --noise")
    before, after = ({(r.label["sweep"], r.label["repeat"]): r for r in s.runs if "sweep" in r.label} for s in (a, b))
    if len(turns := sorted(before.keys() & after.keys())) >= max(2, min(len(a.runs), len(b.runs))):
        timings = a.timings([before[turn] for turn in turns]), b.timings([after[turn] for turn in turns])
        return Comparison(a, b, inference.paired(*timings, confidence), f"{len(turns)} pairs of runs that took turns")
    method = "the spread between runs; they did not take turns, so a change in the machine would count too"
    return Comparison(a, b, inference.unpaired(a.timings(), b.timings(), confidence), method)


def differing(a: dict[str, Any], b: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: [a.get(name), b.get(name)] for name in a | b if a.get(name) != b.get(name)}


def _facts(side: Side) -> dict[str, dict[str, Any]]:
    recipe, run = side.recipe, side.runs[0]
    environment = {name: value for name, value in run.environment.items() if not isinstance(value, dict)}
    return {
        "plan": {"family": recipe.family, "model": recipe.model, **recipe.settings},
        "in effect": {name: run.effective.get(name) for name in IN_EFFECT},
        "environment": environment | run.environment.get("packages", {}) | run.environment.get("variables", {}),
    }


def _course(recipe: Recipe) -> tuple[object, ...]:
    return recipe.architecture, recipe.data, recipe.training.seed, recipe.batch.global_batch_size


def _held_out(recipe: Recipe) -> dict[str, Any]:
    """The settings that a validation loss follows, beside the weights."""
    data = vars(recipe.data) | ({"path": None} if recipe.data.val_data else {})
    return {name: value for name, value in data.items() if name not in OF_TRAINING_ALONE}


def _shown(value: object) -> str:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else "unset" if value is None else str(value)
