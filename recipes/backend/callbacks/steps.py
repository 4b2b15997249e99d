"""Measures each training step, without waiting for the device."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import Logger
from megatron.core import parallel_state

from recipes.backend.callbacks.writer import Metrics, MetricsWriter
from recipes.backend.device import now, sent
from recipes.backend.patches.lightning import log_into
from recipes.spec.features.recording import past_warm_up

# Our names for what NeMo logs.
LOGGED = {"loss": "reduced_train_loss", "grad_norm": "grad_norm", "lr": "lr"}
COUNTED = ("samples", "tokens")


@dataclass
class Step:
    number: int
    values: dict[str, Any]  # on their way to the host until `end` has passed
    waited: float
    start: Any
    end: Any


class StepRecorder(pl.Callback):
    """Hands `record` and the loggers the metrics of each step, on another thread, once the device has got that far.

    Only the metrics of global rank 0 are whole under pipeline parallelism.
    """

    def __init__(
        self, record: Callable[[Metrics], None], loggers: Sequence[Logger] = (), profiled: Container[int] = ()
    ) -> None:
        self.record, self.loggers, self.profiled = record, loggers, profiled
        self.logged: dict[str, Any] = {}
        self.pending: deque[Step] = deque()
        self.times: list[tuple[int, float, float]] = []  # each step's number, its seconds, and its wait for data
        self.watts: list[float] = []
        self.writer: MetricsWriter | None = None

    def on_train_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        log_into(self.logged, model)
        self.writer = MetricsWriter(self.record, self.loggers if trainer.is_global_zero else ())

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        self._hand_over()  # only now, since the last step may have been validated after its end
        self.waited, self.taken, self.start = _waited(trainer), trainer.datamodule.taken.copy(), now()

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        values = {name: _to_host(self.logged.get(key)) for name, key in LOGGED.items()}
        if size := trainer.datamodule.epoch_size:
            values["epoch"] = trainer.datamodule.position / size
        if "initial_val_loss" in self.logged:
            values["initial_val_loss"] = self.logged.pop("initial_val_loss")
        if taken := trainer.datamodule.taken - self.taken:  # where sequences are not one whole sample each
            counts = sent(torch.tensor([taken[name] for name in COUNTED]))
            torch.distributed.all_reduce(counts, group=parallel_state.get_data_parallel_group())
            values |= zip(COUNTED, _to_host(counts), strict=True)
        chunks = trainer.strategy.megatron_parallel
        parts = [each.step_metrics() | (each.objective.step_metrics() if each.objective else {}) for each in chunks]
        for name in parts[0]:
            torch.distributed.all_reduce(total := sum(part[name] for part in parts))
            values[name] = _to_host(total)
        self.pending.append(Step(trainer.global_step, values, _waited(trainer) - self.waited, self.start, now()))

    def on_train_end(self, *args: Any) -> None:
        self.flush()
        self._close(succeeded=True)

    def on_exception(self, *args: Any) -> None:
        try:
            self._hand_over()  # and no waiting: the device may be stuck in a collective
        except (RuntimeError, FloatingPointError):
            pass  # the first error is the one to show
        finally:
            self._close(succeeded=False)

    def flush(self) -> None:
        """Returns once every step so far is written. Raises FloatingPointError if one of them was not finite."""
        if self.pending:
            self.pending[-1].end.synchronize()
        self._hand_over()
        if self.writer:
            self.writer.flush()

    def summary(self) -> Metrics:
        """This rank's figures, past warm-up and outside any profile."""
        timed = [each for each in past_warm_up(self.times) if each[0] not in self.profiled]
        seconds, waits = [each[1] for each in timed], [each[2] for each in timed]
        return {
            "step_seconds": statistics.median(seconds) if timed else None,
            "data_wait": sum(waits) / sum(seconds) if timed else None,
            "watts": statistics.median(self.watts) if self.watts else None,
        }

    def _hand_over(self) -> None:
        if self.pending and "val_loss" in self.logged:
            self.pending[-1].values["val_loss"] = self.logged.pop("val_loss")
        while self.writer and self.pending and self.pending[0].end.query():
            step = self.pending.popleft()
            values = {
                name: value if value is None else (int if name in COUNTED else float)(value)
                for name, value in step.values.items()
            }
            if not all(math.isfinite(value or 0) for value in values.values()):
                self.pending.clear()
                raise FloatingPointError(
                    f"step {step.number} has loss {values['loss']} and gradient norm {values['grad_norm']}; "
                    "try a lower --lr"
                )
            seconds = step.start.elapsed_time(step.end) / 1000
            self.times.append((step.number, seconds, step.waited))
            self.writer.put({"step": step.number, **values, "seconds": seconds, "data_seconds": step.waited})

    def _close(self, succeeded: bool) -> None:
        writer, self.writer = self.writer, None
        if writer:
            self.watts = writer.watts
            writer.close(succeeded)


def _waited(trainer: pl.Trainer) -> float:
    return trainer.datamodule.waited_seconds


def _to_host(value: Any) -> Any:
    """Start copying a tensor to the host, without waiting for the device."""
    return value.detach().to("cpu", non_blocking=True, copy=True) if isinstance(value, torch.Tensor) else value
