"""The Recipe: a plan with the methods that check, estimate and build it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.checks import faults_of
from recipes.estimate import Estimate, estimate
from recipes.spec.faults import RecipeError
from recipes.spec.plan import A, D, Plan

if TYPE_CHECKING:
    from nemo.lightning import MegatronStrategy

    from recipes.backend.build import Build


@dataclass(frozen=True)
class Recipe(Plan[A, D]):
    """Frozen data with every default resolved. Make one with a family's `pretrain_recipe` or `finetune_recipe`."""

    @staticmethod
    def of(plan: Plan[A, D]) -> "Recipe[A, D]":
        return Recipe(**vars(plan))

    def check(self) -> None:
        """Raise one RecipeError that lists every fault, if there is any."""
        if faults := faults_of(self):
            raise RecipeError(faults)

    def estimate(self) -> Estimate:
        """Parameters, FLOPs a step, and bytes on the fullest device."""
        return estimate(self)

    def strategy(self) -> "MegatronStrategy":
        """Check the recipe, and return its configured `nemo.lightning.MegatronStrategy`."""
        self._load_stack()
        from recipes.backend.strategy import make_strategy

        return make_strategy(self)

    def build(self, folder: str | os.PathLike[str] = ".") -> "Build":
        """Check the recipe, and return its model, data, trainer and optimizer. Checkpoints and logs go to `folder`."""
        self._load_stack()
        from recipes.backend.build import build

        return build(self, Path(folder))

    def _load_stack(self) -> None:
        from recipes.backend import stack

        self.check()
        stack.load(cpu=self.hardware.is_cpu)
