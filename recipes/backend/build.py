"""From a recipe to the objects that train it."""

import sys
from pathlib import Path
from types import ModuleType

from nemo import lightning as nl

from recipes.backend import stack
from recipes.backend.built import Build
from recipes.backend.callbacks.checkpointer import Checkpointer
from recipes.backend.callbacks.optional import make_callbacks, make_loggers
from recipes.backend.callbacks.sampling import Sampler
from recipes.backend.callbacks.start import Start
from recipes.backend.callbacks.validation import Validator
from recipes.backend.data.encoded import EncodeOnce
from recipes.backend.data.module import RecipeData
from recipes.backend.models.base import make_model
from recipes.backend.objectives.dpo import Dpo
from recipes.backend.patches.lightning import keep_signal_handlers
from recipes.backend.patches.torch import expand_segments
from recipes.backend.strategy import make_optimizer, make_precision, make_strategy
from recipes.backend.transforms.compiling import use_a_private_cache
from recipes.checks.toolchain import toolchain_faults
from recipes.estimate.reserve import has_expandable_segments
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.features.custom import Custom
from recipes.spec.plan import Plan
from recipes.stored.stopping import can_be_requeued, stop_on_notice

MODULE = "megarecipes_customization"


def build(plan: Plan, folder: Path = Path()) -> Build:
    """Make the model, data, trainer and optimizer. Checkpoints, profiles and the files of loggers go to `folder`."""
    hardware = plan.hardware
    stack.prepare(plan)
    if faults := toolchain_faults(plan):
        raise RecipeError(faults)
    use_a_private_cache()
    if has_expandable_segments(plan):
        expand_segments()
    model, optimizer = make_model(plan), make_optimizer(plan)
    optimizer.connect(model)
    encoding = EncodeOnce(model, folder) if plan.settings.get("encode_once") else None
    start = Start(plan, folder)
    objective = Dpo(model, start) if plan.settings.get("objective") == "dpo" else None
    loggers = make_loggers(plan, folder, start.wandb_id)
    checkpointer = Checkpointer(plan, folder, start) if plan.saving.save else None
    validator = Validator(plan, model, checkpointer) if plan.data.is_validated else None
    sampler = Sampler(start, loggers, checkpointer) if plan.records.sample_prompt else None
    if encoding and sampler:
        encoding.meanwhile = sampler.setup
    trainer = nl.Trainer(
        accelerator="cpu" if hardware.is_cpu else "gpu",
        devices=hardware.gpus_per_node,
        num_nodes=hardware.nodes,
        strategy=make_strategy(plan),
        plugins=make_precision(plan),
        max_steps=plan.training.max_steps,
        limit_val_batches=0,
        use_distributed_sampler=False,
        callbacks=[
            *make_callbacks(plan, folder),
            *filter(None, [encoding, start, objective, validator, checkpointer, sampler]),
        ],
        logger=loggers or False,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    built = Build(model, RecipeData(plan, model.samples, model.noise, model.sequence_length), trainer, optimizer)
    if plan.saving.save:
        keep_signal_handlers(trainer)
        if can_be_requeued():
            stop_on_notice()
    if plan.custom.customize:
        _customize(plan.custom, folder, built)
    return built


def _customize(custom: Custom, folder: Path, built: Build) -> None:
    file = custom.copy_in(folder) if custom.copy_in(folder).exists() else custom.file
    module = sys.modules[MODULE] = ModuleType(MODULE)  # dataclasses and pickle look a class's module up
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    returned = getattr(module, custom.function)(built)
    if returned is not None and returned is not built:
        message = f"{custom.function} returned something, which would not be used"
        raise refusal("customize", message, "change the build through its hooks, and return nothing")
