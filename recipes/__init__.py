"""What to train: one module per model family, each with `pretrain_recipe` and `finetune_recipe`."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036  a job runs this code in whatever Python its site has
    sys.exit(f"megarecipes needs Python 3.11 or 3.12, and {sys.executable} is {sys.version.split()[0]}")

from recipes.api.recipe import Recipe
from recipes.backend.built import Build
from recipes.spec.faults import Fault, RecipeError

__all__ = ["Build", "Fault", "Recipe", "RecipeError"]
__version__ = "0.1.0"
