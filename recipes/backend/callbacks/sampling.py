"""Samples from the model as it trains, into the run folder and the loggers."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy
import torch
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL.Image import Image

from recipes.backend.callbacks.checkpointer import Checkpointer
from recipes.backend.callbacks.start import Start
from recipes.backend.forward_only import evaluating
from recipes.backend.hf.base import Request, published_model
from recipes.backend.hf.sample import save_frames
from recipes.backend.replies import reply
from recipes.files.atomic import write_bytes
from recipes.spec.data import Captioned
from recipes.stored.samples import sample_file, sample_suffix

SHOWN_FRAMES = 8  # of a clip in TensorBoard, whose videos would need moviepy


class Sampler(pl.Callback):
    """All ranks take part in each sample, and the first writes it. A prompt has the same noise at every step."""

    def __init__(self, start: Start, loggers: Sequence[Logger], checkpointer: Checkpointer | None) -> None:
        self.plan, self.folder, self.start = start.plan, start.folder, start
        self.loggers, self.checkpointer = loggers, checkpointer
        records = self.plan.records
        self.requests = [Request(each, 0, records.sample_steps, records.sample_image) for each in records.sample_prompt]
        self.embedded: dict[Request, Any] = {}

    def setup(self, *args: Any, **kwargs: Any) -> None:
        """Encode the prompts before the model is built, so that the GPU never holds it beside the text encoders."""
        if isinstance(self.plan.data, Captioned) and not self.embedded:
            published: Any = published_model(self.plan)
            self.embedded = {request: published.embed(request) for request in self.requests}
            gc.collect()
            torch.cuda.empty_cache()

    def on_train_start(self, trainer: pl.Trainer, *args: Any) -> None:
        if trainer.global_step == 0:
            self._sample(trainer)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        step, every = trainer.global_step, self.plan.records.sample_every
        is_due = trainer.should_stop or step == trainer.max_steps or (every and step % every == 0)
        if is_due and not (self.checkpointer and self.checkpointer.has_notice):
            self._sample(trainer)

    def _sample(self, trainer: pl.Trainer) -> None:
        chunks = list(trainer.strategy.megatron_parallel)
        for number, request in enumerate(self.requests, start=1):
            # Its shapes are not those of training, and each would take a graph of its own.
            with evaluating(chunks), torch.compiler.set_stance("force_eager"):
                made = self._make(chunks, request)
            if trainer.is_global_zero:
                self._write(made, trainer.global_step, number)

    def _make(self, chunks: list[Any], request: Request) -> str | list[Image]:
        if not isinstance(self.plan.data, Captioned):
            return reply(chunks, request)
        published: Any = published_model(self.plan, self.start.published)
        frames = published.sample_live(chunks[0], request, self.embedded[request])
        gc.collect()  # the VAE, if it was loaded for this alone
        return frames

    def _write(self, made: str | list[Image], step: int, number: int) -> None:
        file, key = sample_file(self.folder, step, number, sample_suffix(self.plan)), f"samples/prompt-{number}"
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(made, str):
            write_bytes(file, made.encode())
        else:
            save_frames(made, file, self.plan)
        for logger in self.loggers:
            if isinstance(logger, TensorBoardLogger):
                _to_tensorboard(logger, key, made, step)
            elif isinstance(logger, WandbLogger):
                _to_wandb(logger, key, file, self.plan.records.sample_prompt[number - 1], step)


def _to_tensorboard(logger: TensorBoardLogger, key: str, made: str | list[Image], step: int) -> None:
    if isinstance(made, str):
        logger.experiment.add_text(key, "\n".join(f"    {line}" for line in made.splitlines()), step)  # not Markdown
    else:
        frames = numpy.stack(made[:: -(-len(made) // SHOWN_FRAMES)])
        logger.experiment.add_images(key, frames, step, dataformats="NHWC")


def _to_wandb(logger: WandbLogger, key: str, file: Path, prompt: str, step: int) -> None:
    if file.suffix == ".txt":
        logger.log_text(key, ["step", "prompt", "reply"], [[str(step), prompt, file.read_bytes().decode()]], step=step)
    elif file.suffix == ".png":
        logger.log_image(key, [str(file)], step, caption=[prompt])
    else:
        logger.log_video(key, [str(file)], step, caption=[prompt], format=["mp4"])
