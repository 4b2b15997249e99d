"""Every hook of --customize, in one function.

megarecipes llm --model tiny --customize examples/customize.py:customize
"""

import torch
from lightning.pytorch import Callback, Trainer
from torch.nn import functional
from torch.utils.data import Subset

from recipes import Build


class ShowStep(Callback):
    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        print(f"rank {trainer.global_rank} has done step {trainer.global_step}", flush=True)


def smoothed(logits: torch.Tensor, labels: torch.Tensor, batch: dict) -> torch.Tensor:
    return functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none", label_smoothing=0.1)


def customize(build: Build) -> None:
    build.trainer.callbacks.append(ShowStep())
    build.data.use_samples(lambda samples: Subset(samples, range(4)))
    build.model.use_loss(smoothed)
    build.optimizer.use(torch.optim.RMSprop, momentum=0.5)
