"""The Recipe: a plan with the methods that check, estimate and build it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from recipes.api.keywords import AllKeywords
from recipes.api.requests import replanned
from recipes.backend.built import Build
from recipes.checks import faults_of
from recipes.estimate import Estimate, estimate
from recipes.resolving.earlier import kept_by
from recipes.spec.faults import RecipeError
from recipes.spec.plan import A, D, Plan

if TYPE_CHECKING:
    import nemo_run as run
    from nemo.lightning import MegatronStrategy


@dataclass(frozen=True)
class Recipe(Plan[A, D]):
    """Frozen data with every default resolved. Make one with a family's `pretrain_recipe` or `finetune_recipe`."""

    @staticmethod
    def of(plan: Plan[A, D]) -> "Recipe[A, D]":
        return Recipe(**vars(plan))

    def check(self) -> None:
        """Raise one RecipeError that lists every fault, if there is any."""
        if faults := faults_of(self):
            from recipes.checks.fix_search import with_tried_fixes  # an accepted plan has no need of it

            raise RecipeError(with_tried_fixes(self, faults, replanned))

    def estimate(self) -> Estimate:
        """Parameters, FLOPs a step, and bytes on the fullest device."""
        return estimate(self)

    def replace(self, model: str | None = None, **options: Unpack[AllKeywords]) -> Self:
        """The recipe that its factory would have given with these options too. None unsets one."""
        return replanned(self, {"model": model, **options} if model else options)

    def partial(self, folder: str | os.PathLike[str] = ".") -> "run.Partial":
        """A `run.Partial` that trains this recipe, with NeMo's names for its settings. Checkpoints go to `folder`."""
        from recipes.api.partial import as_partial  # too slow for the checking path

        return as_partial(self, folder)

    @staticmethod
    def from_partial(partial: "run.Partial") -> "Recipe":
        """The recipe that a partial now stands for, so that it can be checked before it is submitted."""
        from recipes.api.partial import plan_of

        return Recipe.of(plan_of(partial))

    def strategy(self) -> "MegatronStrategy":
        """Check the recipe, and return its configured `nemo.lightning.MegatronStrategy`."""
        self._load_stack()
        from recipes.backend.strategy import make_strategy

        return make_strategy(self)

    def build(self, folder: str | os.PathLike[str] = ".") -> Build:
        """Check the recipe, and return its model, data, trainer and optimizer. Checkpoints and logs go to `folder`."""
        self._load_stack()
        from recipes.backend.build import build

        kept = kept_by(os.fspath(folder), self.family) if self.saving.save else {}  # by the run that is carried on
        changes = {
            name: value for name, value in kept.items() if value != self.settings[name] and not self.was_given(name)
        }
        return build(replanned(self, changes) if changes else self, Path(folder))

    def _load_stack(self) -> None:
        from recipes.backend import stack

        self.check()
        stack.load(cpu=self.hardware.is_cpu)
