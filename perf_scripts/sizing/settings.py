"""The options of the batch sizer. They lead to a number in the plan, and are no part of it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.api.recipe import Recipe
from recipes.estimate.sizer import Rounding, sized
from recipes.spec.faults import Fault, RecipeError, plural, refusal, some
from recipes.spec.options import option

if TYPE_CHECKING:  # every command line has these options, and few need a fit
    from perf_scripts.sizing.fit import Fit


@dataclass(frozen=True)
class Sizing:
    capacity: str | None = option(None, "memory that a device may fill, such as 24000MiB; 90% of the GPU when unset")
    batch_multiple: int = option(1, "round the batch down to a multiple of N", most=2**20)
    power_of_two: bool = option(False, "round the batch down to a power of two")
    observations: str | None = option(None, "measured peaks: a folder of runs, or milabench's scaling file", path=True)
    name: str | None = option(None, "the series in that file, or the preset among those runs")

    @property
    def rounding(self) -> Rounding:
        return Rounding(self.batch_multiple, self.power_of_two)

    @property
    def capacity_bytes(self) -> float | None:
        from perf_scripts.sizing.observations import parse_bytes

        if self.capacity is not None and parse_bytes(self.capacity, "--capacity") < 1:
            raise refusal("value", "--capacity is 0", "give the memory that a device may fill")
        return parse_bytes(self.capacity, "--capacity") if self.capacity else None

    def apply(self, recipe: Recipe, log_dir: str) -> tuple[Recipe, list[Fault]]:
        """The recipe with its micro batch chosen, and warnings about that choice."""
        line = self._line(recipe, log_dir)
        measured = (line.bytes_at, plural(len(line.used), "measured peak")) if line else None
        recipe = sized(recipe, self.capacity_bytes, self.rounding, measured)
        return recipe, doubts(line, recipe.batch.micro_batch_size) if line else []

    def _line(self, recipe: Recipe, log_dir: str) -> "Fit | None":
        from perf_scripts.sizing.fit import fit
        from perf_scripts.sizing.observations import from_runs, readings_in

        if self.observations:
            return fit(readings_in(Path(self.observations), self.name, like=recipe))
        if self.name:
            raise refusal("auto-batch", "--name has no effect without --observations", "drop --name")
        try:
            return fit(from_runs(Path(os.path.expanduser(log_dir)), None, like=recipe))
        except RecipeError as error:
            if error.faults[0].rule != "observations":
                raise
            return None  # too few earlier runs, so the estimate decides


def doubts(line: "Fit", batch_size: int) -> list[Fault]:
    found = []
    if line.left_out:
        named = some([f"{reading} ({reason})" for reading, reason in line.left_out], most=20)
        found.append(Fault("left-out", f"{plural(len(line.left_out), 'reading')} left out: {named}", "measure again"))
    if line.extrapolates(batch_size):
        span = f"{min(line.used).batch_size} to {max(line.used).batch_size}"
        found.append(Fault("extrapolated", f"batch {batch_size} is extrapolated from {span}", "try it in a short run"))
    return found
