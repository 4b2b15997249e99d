"""Writes a rank's metrics on a thread of their own, so that no disk or service holds up a step."""

import resource
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import torch
from lightning.pytorch.loggers import Logger, WandbLogger

Metrics = dict[str, Any]
SAMPLE_SECONDS = 1


class MetricsWriter:
    """Passes each step's metrics to `record` and the loggers, on a thread of its own.

    It never waits for the device, which would break a CUDA graph that is being captured.
    """

    def __init__(self, record: Callable[[Metrics], None], loggers: Sequence[Logger]) -> None:
        self.record, self.loggers = record, loggers
        for logger in loggers:
            logger.experiment  # noqa: B018  connects, so that a refused login ends the run before its first step
        self.device = torch.cuda.current_device() if torch.cuda.is_available() else None
        self.watts: list[float] = []
        self.sampled_at = -float("inf")
        self.error: Exception | None = None
        self.queue: SimpleQueue[Metrics | threading.Event] = SimpleQueue()
        threading.Thread(target=self._run, name="metrics", daemon=True).start()

    def put(self, metrics: Metrics) -> None:
        self._raise_error()
        self.queue.put(metrics)

    def flush(self) -> None:
        self._wait()
        self._raise_error()

    def close(self, succeeded: bool) -> None:
        self._wait()
        for logger in self.loggers:
            logger.finalize("success" if succeeded else "failed")
            if isinstance(logger, WandbLogger):  # a worker exits without the handlers that would send the last steps
                logger.experiment.finish(exit_code=int(not succeeded))

    def _wait(self) -> None:
        self.queue.put(reached := threading.Event())
        reached.wait()

    def _raise_error(self) -> None:
        if self.error:
            raise RuntimeError(f"cannot write the metrics: {self.error}") from self.error

    def _run(self) -> None:
        while True:
            item = self.queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                self._write(item | self._readings())
            except Exception as error:
                self.error = self.error or error

    def _write(self, metrics: Metrics) -> None:
        self.record(metrics)
        scalars = {name: value for name, value in metrics.items() if value is not None and name != "step"}
        scalars["reduced_train_loss"] = scalars.pop("loss")  # NeMo's name, which its users' dashboards have
        initial = scalars.pop("initial_val_loss", None)
        for logger in self.loggers:
            if initial is not None:
                logger.log_metrics({"val_loss": initial}, 0)
            logger.log_metrics(scalars, metrics["step"])

    def _readings(self) -> Metrics:
        if self.device is None:
            return {"peak_bytes": resident_peak()}
        readings = {"peak_bytes": torch.cuda.max_memory_reserved(self.device)}
        if time.monotonic() - self.sampled_at >= SAMPLE_SECONDS:
            self.sampled_at = time.monotonic()
            try:  # torch asks NVML or AMD SMI
                readings["device_bytes"] = torch.cuda.device_memory_used(self.device)
                readings["watts"] = torch.cuda.power_draw(self.device) / (1 if torch.version.hip else 1000)
                self.watts.append(readings["watts"])
            except Exception:  # no such library, or a device that does not tell
                self.sampled_at = float("inf")
        return readings


def resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
