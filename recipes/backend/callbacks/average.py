"""The moving average of the trained weights. A rank keeps it for its own share, beside Adam's moments."""

from typing import Any

import lightning.pytorch as pl

from recipes.backend.patches.torch import ManyTensors
from recipes.backend.weights.live import averages


class MovingAverage(pl.Callback):
    def __init__(self, decay: float) -> None:
        self.decay = decay

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        # As in diffusers' EMAModel, the decay rises from 0, so that a short run is not mostly its first weights.
        step = trainer.global_step
        decay = min(self.decay, step / (9 + step)) if step > 1 else 0
        if pairs := averages(trainer):
            ManyTensors.lerp([average for average, _ in pairs], [weight for _, weight in pairs], 1 - decay)
