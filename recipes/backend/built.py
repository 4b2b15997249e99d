"""What `Recipe.build` returns. This module is light, so that any program may import it for its annotations."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from nemo.lightning import Trainer

    from recipes.backend.data.module import RecipeData
    from recipes.backend.models.base import RecipeModel
    from recipes.backend.optim.step import ShardedOptimizer


class Build(NamedTuple):
    """The objects that train a recipe.

    `trainer.fit(model, data)` trains; the optimizer is connected to the model already.
    """

    model: "RecipeModel"
    data: "RecipeData"
    trainer: "Trainer"
    optimizer: "ShardedOptimizer"
