"""Whether two sets of timings differ.

Steps of a run are correlated, and all of them share its luck, so a run counts as one observation: the logarithm of its
median. The spread between runs then holds both kinds of noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import fmean, median, variance

from recipes.spec.faults import refusal

CONFIDENCE = 0.99
BATCHES = 4  # of a single run; long ones, so that their medians are nearly independent
FASTER, SLOWER, SAME = "faster", "slower", "no detectable difference"

Timings = Sequence[Sequence[float]]  # the step times of each run


@dataclass(frozen=True)
class Ratio:
    """B's time over A's."""

    value: float
    low: float
    high: float
    confidence: float

    @property
    def verdict(self) -> str:
        return FASTER if self.high < 1 else SLOWER if self.low > 1 else SAME


def require_scipy() -> None:
    if not find_spec("scipy"):
        raise refusal("scipy", "a comparison needs SciPy", "pip install scipy")


def paired(a: Timings, b: Timings, confidence: float = CONFIDENCE) -> Ratio:
    """The ratio for runs that took turns, in pairs. Slow drift cancels within each pair."""
    changes = [_level(after) - _level(before) for before, after in zip(a, b, strict=True)]
    return _ratio(fmean(changes), [(variance(changes) / len(changes), len(changes) - 1)], confidence)


def unpaired(a: Timings, b: Timings, confidence: float = CONFIDENCE) -> Ratio:
    """The ratio with Welch's interval. A side with one run is taken to vary as the other does."""
    before, after = [_level(run) for run in a], [_level(run) for run in b]
    parts = [(variance(side) / len(side), len(side) - 1.0) for side in (before, after) if len(side) > 1]
    if len(parts) == 1:
        ((of_mean, freedom),) = parts
        parts = [(of_mean * (freedom + 2), freedom)]
    return _ratio(fmean(after) - fmean(before), parts, confidence)


def single(a: Sequence[float], b: Sequence[float], noise: float, confidence: float = CONFIDENCE) -> Ratio:
    """The ratio of two single runs.

    The `noise` between runs is assumed, and that within each is measured over batches of steps.
    """
    parts = [(2 * math.log1p(noise) ** 2, math.inf)]
    for steps in (a, b):
        count = min(BATCHES, len(steps))
        batches = [_level(steps[n * len(steps) // count : (n + 1) * len(steps) // count]) for n in range(count)]
        if count > 1:
            parts.append((variance(batches) / count, count - 1))
    return _ratio(_level(b) - _level(a), parts, confidence)


def _level(steps: Sequence[float]) -> float:
    return math.log(median(steps))


def _ratio(change: float, parts: Sequence[tuple[float, float]], confidence: float) -> Ratio:
    """The ratio and interval for a change in logarithms.

    `parts` are the independent variances of `change`, each with its degrees of freedom.
    """
    from scipy.special import stdtrit

    total, doubt = sum(part for part, _ in parts), sum(part**2 / freedom for part, freedom in parts)
    freedom = total**2 / doubt if doubt else 1e9  # Welch and Satterthwaite's
    margin = min(float(stdtrit(freedom, (1 + confidence) / 2)) * math.sqrt(total), 100)
    return Ratio(math.exp(change), math.exp(change - margin), math.exp(change + margin), confidence)
