"""Lightning."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.strategies import Strategy
from nemo.lightning import MegatronStrategy

from recipes.backend.patches import Changes, Patch


@Patch
def state_stays_on_the_device() -> Changes:
    """When training ends, Lightning copies the model and the optimizer's state to the host, which may have no room."""
    teardown = Strategy.teardown

    def without_copies(self: Strategy) -> None:
        if not isinstance(self, MegatronStrategy):
            return teardown(self)
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    yield Strategy, "teardown", without_copies


def keep_signal_handlers(trainer: pl.Trainer) -> None:
    """Lightning adds a handler of its own for SIGTERM, which would end a preempted run before its save."""
    trainer._signal_connector.register_signal_handlers = lambda: None


def continue_after(trainer: pl.Trainer, step: int) -> None:
    """Set the count of steps taken. Lightning has a way to do so only from a checkpoint of its own."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop._batches_that_stepped = step


def log_into(logged: dict[str, Any], model: pl.LightningModule) -> None:
    """Keep what the model logs as it is. Lightning would wait for the device on every step, for a progress bar."""
    model.log = lambda name, value, **how: logged.__setitem__(name, value)
