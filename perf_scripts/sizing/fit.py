"""A line through measured peaks, which faulty readings do not bend."""

from dataclasses import dataclass
from math import floor
from types import ModuleType
from typing import NamedTuple

from recipes.spec.devices import size
from recipes.spec.faults import plural, refusal

LEAST_SIZES = 3  # two always lie on a line, so a wrong one would go unseen
IMPOSSIBLE = 1.5  # times above or below the line through most readings
NOISE = 0.03  # of the line, or three deviations of the readings if that is more
FLAT = 0.01  # of the highest reading


class Reading(NamedTuple):
    batch_size: int
    bytes: float

    def __str__(self) -> str:
        return f"{size(self.bytes)} at batch {self.batch_size}"


@dataclass(frozen=True)
class Fit:
    slope: float
    intercept: float
    used: list[Reading]
    left_out: list[tuple[Reading, str]]  # each with the reason

    def bytes_at(self, batch_size: int) -> float:
        """The line's value, and no less than a batch of up to this size was seen to take."""
        seen = (reading.bytes for reading in self.used if reading.batch_size <= batch_size)
        return max([self.intercept + self.slope * batch_size, *seen])

    def largest_within(self, capacity: float) -> int:
        below = (reading.batch_size - 1 for reading in self.used if reading.bytes > capacity)
        return max(min([floor((capacity - self.intercept) / self.slope), *below]), 0)

    def extrapolates(self, batch_size: int) -> bool:
        return not min(self.used).batch_size <= batch_size <= max(self.used).batch_size


def fit(readings: list[Reading]) -> Fit:
    """The line that most readings follow, raised to cover their noise. Raises RecipeError where too few are sound."""
    reasons = dict.fromkeys(_capped(_enough(readings)), "capped by the device")
    rest = _enough([reading for reading in readings if reading not in reasons])
    slope, intercept = _repeated_medians(rest)
    for reading in rest:
        expected = intercept + slope * reading.batch_size
        if not expected / IMPOSSIBLE <= reading.bytes <= expected * IMPOSSIBLE or not reading.bytes:
            reasons[reading] = f"impossible; the others give {size(expected)}"
    possible = _enough([reading for reading in rest if reading not in reasons])
    slope, intercept = _repeated_medians(possible)
    if slope < 1:
        raise refusal("observations", "the readings do not grow with the batch", "measure larger batches too")
    misses = {each: each.bytes - intercept - slope * each.batch_size for each in possible}
    deviation = float(_statistics().median_abs_deviation([misses[each] for each in possible], scale="normal"))
    near = [each for each in possible if abs(misses[each]) <= max(NOISE * each.bytes, 3 * deviation)]
    for reading in set(possible) - set(near):
        # A high reading may be true. It stays as a floor, unless as large a batch was seen to take less.
        is_refuted = any(each.batch_size >= reading.batch_size and each.bytes < reading.bytes for each in near)
        if misses[reading] < 0 or is_refuted:
            reasons[reading] = f"an outlier; the others give {size(reading.bytes - misses[reading])}"
    margin = max([2 * deviation, *(misses[each] for each in near)])
    used = [reading for reading in possible if reading not in reasons]
    return Fit(slope, intercept + margin, used, [(each, reasons[each]) for each in readings if each in reasons])


def _enough(readings: list[Reading]) -> list[Reading]:
    if (count := len({reading.batch_size for reading in readings})) < LEAST_SIZES:
        message = f"there are sound readings of {plural(count, 'batch size')}, and a fit needs {LEAST_SIZES}"
        raise refusal("observations", message, "measure more batch sizes, below the device's capacity")
    return readings


def _capped(readings: list[Reading]) -> list[Reading]:
    """The readings that met the device's limit: the highest, if they are level over batches a tenth or more apart."""
    highest = max(reading.bytes for reading in readings)
    top = [reading for reading in readings if reading.bytes >= (1 - FLAT) * highest]
    return top if max(top).batch_size >= 1.1 * min(top).batch_size else []


def _repeated_medians(readings: list[Reading]) -> tuple[float, float]:
    """The slope and intercept by Siegel's method, which holds while fewer than half of the readings are wrong."""
    line = _statistics().siegelslopes([each.bytes for each in readings], [each.batch_size for each in readings])
    return float(line.slope), float(line.intercept)


def _statistics() -> ModuleType:
    try:
        from scipy import stats  # too slow for the checking path
    except ImportError:
        raise refusal("scipy", "a fit to measured peaks needs SciPy", "pip install scipy") from None
    return stats
