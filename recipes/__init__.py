"""What to train: one module per model family, each with `pretrain_recipe` and `finetune_recipe`."""

from recipes.api.recipe import Recipe
from recipes.spec.faults import Fault, RecipeError

__all__ = ["Fault", "Recipe", "RecipeError"]
__version__ = "0.1.0"
