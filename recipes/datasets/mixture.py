"""Several sources of --data, drawn by their weights."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from recipes.datasets.order import index_at
from recipes.datasets.views import Joined
from recipes.spec.plan import P
from recipes.spec.seeds import seed_for


def source_plans(plan: P) -> list[P]:
    """A plan for each source, which has it as its --data."""
    return [replace(plan, data=replace(plan.data, path=source.path)) for source in plan.data.sources]


def mixed(plan: P, samples_of: Callable[[P], Any]) -> Any:
    """The samples of a plan that may have several sources."""
    if len(sources := plan.data.sources) < 2:
        return samples_of(plan)
    return Mixture(list(map(samples_of, source_plans(plan))), [source.draws for source in sources])


class Mixture(Joined):
    """The samples of all sources, one source after another; and the order in which a run takes them."""

    def __init__(self, parts: Sequence[Any], draws: Sequence[int]) -> None:
        super().__init__(parts)
        self.draws, self.firsts = draws, [0, *accumulate(draws)]
        lengths = [getattr(part, "lengths", None) for part in parts]
        self.lengths = Joined(lengths) if all(lengths) else None

    def index_at(self, position: int, seed: int) -> int:
        """Each round has `draws` samples of each source, shuffled. Each source goes through epochs of its own."""
        in_a_round = self.firsts[-1]
        slot = index_at(position, in_a_round, seed_for(seed, "sources"))
        source = bisect(self.firsts, slot) - 1
        drawn = position // in_a_round * self.draws[source] + slot - self.firsts[source]
        return self.runs.starts[source] + index_at(drawn, len(self.parts[source]), seed_for(seed, "source", source))
