"""Change and run a recipe as NeMo's own are."""

import nemo_run as run

from recipes import Recipe, flux

recipe = flux.pretrain_recipe(model="tiny").partial()
recipe.trainer.max_steps = 5
recipe.trainer.strategy.tensor_model_parallel_size = 2
Recipe.from_partial(recipe).check()  # the ranks would too, but only after the queue

if __name__ == "__main__":  # nemo-run loads this script on every rank
    run.run(recipe, executor=run.LocalExecutor(ntasks_per_node=2, launcher="torchrun"))
