"""A line through measured peaks, which faulty readings do not bend."""

from dataclasses import dataclass
from math import floor
from statistics import linear_regression, median
from typing import NamedTuple

from recipes.estimate.devices import size
from recipes.spec.faults import plural, refusal

LEAST_SIZES = 3  # two always lie on a line, so a wrong one would go unseen
IMPOSSIBLE = 1.5  # times above or below the line through most readings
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
        return self.intercept + self.slope * batch_size

    def largest_within(self, capacity: float) -> int:
        return max(floor((capacity - self.intercept) / self.slope), 0)

    def extrapolates(self, batch_size: int) -> bool:
        return not min(self.used).batch_size <= batch_size <= max(self.used).batch_size


def fit(readings: list[Reading]) -> Fit:
    """Fit a line to the sound readings. Raises RecipeError where too few are sound."""
    reasons = dict.fromkeys(_capped(_enough(readings)), "capped by the device")
    rest = _enough([reading for reading in readings if reading not in reasons])
    slope, intercept = _repeated_medians(rest)
    for reading in rest:
        expected = intercept + slope * reading.batch_size
        if not expected / IMPOSSIBLE <= reading.bytes <= expected * IMPOSSIBLE or not reading.bytes:
            reasons[reading] = f"impossible; the others give {size(expected)}"
    used = _enough([reading for reading in rest if reading not in reasons])
    slope, intercept = linear_regression([each.batch_size for each in used], [each.bytes for each in used])
    if slope < 1:
        raise refusal("observations", "the readings do not grow with the batch", "measure larger batches too")
    return Fit(slope, intercept, used, [(reading, reasons[reading]) for reading in readings if reading in reasons])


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
    slope = median(median((b - y) / (a - x) for a, b in readings if a != x) for x, y in readings)
    return slope, median(y - slope * x for x, y in readings)
