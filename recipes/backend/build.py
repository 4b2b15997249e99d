"""From a recipe to the objects that train it."""

from pathlib import Path
from typing import NamedTuple

from nemo import lightning as nl

from recipes.backend import stack
from recipes.backend.callbacks.checkpointer import Checkpointer
from recipes.backend.callbacks.optional import make_callbacks, make_loggers
from recipes.backend.data.module import RecipeData
from recipes.backend.models.base import RecipeModel, make_model
from recipes.backend.strategy import make_optimizer, make_precision, make_strategy
from recipes.checks.installed import compiler_faults
from recipes.spec.faults import RecipeError
from recipes.spec.plan import Plan


class Build(NamedTuple):
    """The objects that train a recipe.

    `trainer.fit(model, data)` trains; the optimizer is connected to the model already.
    """

    model: RecipeModel
    data: RecipeData
    trainer: nl.Trainer
    optimizer: nl.MegatronOptimizerModule


def build(plan: Plan, folder: Path = Path()) -> Build:
    """Make the model, data, trainer and optimizer. Checkpoints, profiles and the files of loggers go to `folder`."""
    hardware = plan.hardware
    if not hardware.is_cpu:
        stack.prepare_gpus(plan)
    if faults := compiler_faults(plan):
        raise RecipeError(faults)
    model, optimizer = make_model(plan), make_optimizer(plan)
    optimizer.connect(model)
    trainer = nl.Trainer(
        accelerator="cpu" if hardware.is_cpu else "gpu",
        devices=hardware.gpus_per_node,
        num_nodes=hardware.nodes,
        strategy=make_strategy(plan),
        plugins=make_precision(plan),
        max_steps=plan.training.max_steps,
        limit_val_batches=0,
        use_distributed_sampler=False,
        callbacks=[*make_callbacks(plan, folder), Checkpointer(plan, folder)],
        logger=make_loggers(plan, folder) or False,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return Build(model, RecipeData(plan, model.samples, model.noise, model.sequence_length), trainer, optimizer)
