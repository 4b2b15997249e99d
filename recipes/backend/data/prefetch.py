"""Loads batches, and moves them to the device, while the ones before them are trained on."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any

import torch

from recipes.files.text import DataError

Batch = dict[str, Any]
PATIENCE = 600  # seconds


def to_device(batch: Batch) -> Batch:
    """Start moving a batch's tensors to the device."""
    return {
        name: value.cuda(non_blocking=True) if isinstance(value, torch.Tensor) else value
        for name, value in batch.items()
    }


class Prefetcher:
    """Gives the endless `batches` on the device. An error is raised when its batch is due.

    Two threads keep `on_device` batches ready there, and `on_host` more in host memory.
    """

    def __init__(self, batches: Iterator[Batch], on_device: int, on_host: int, source: str) -> None:
        self.batches, self.on_device, self.on_host, self.source = batches, on_device, on_host, source
        self.device, self.copies = torch.cuda.current_device(), torch.cuda.Stream()
        # Each thread has a current device of its own.
        self.loader, self.mover = (
            ThreadPoolExecutor(1, name, torch.cuda.set_device, (self.device,)) for name in ("load", "move")
        )
        self.loaded: deque[Future[Batch]] = deque()
        self.moved: deque[Future[tuple[Batch, Any]]] = deque()

    def __next__(self) -> Batch:
        while len(self.loaded) <= self.on_device + self.on_host:
            self.loaded.append(self.loader.submit(next, self.batches))
        while len(self.moved) <= self.on_device:
            self.moved.append(self.mover.submit(self._move, self.loaded[len(self.moved)]))
        if fault := self.fault_within(1):
            raise fault
        self.loaded.popleft()
        batch, copied = self.moved.popleft().result()
        torch.cuda.current_stream().wait_event(copied)  # the device waits for it, and the host goes on
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                value.record_stream(torch.cuda.current_stream())  # or the next copy could reuse its memory
        return batch

    def fault_within(self, count: int) -> BaseException | None:
        """Wait until the next `count` batches are loaded. Returns the error of the first that cannot be."""
        for coming in islice(self.loaded, count):
            if not wait([coming], PATIENCE).done:
                return DataError(f"{self.source} gave no batch for {PATIENCE} seconds; is its file system answering?")
            if fault := coming.exception():
                return fault
        return None

    def close(self) -> None:
        for thread in (self.loader, self.mover):
            thread.shutdown(wait=False, cancel_futures=True)

    def _move(self, loaded: Future[Batch]) -> tuple[Batch, Any]:
        with torch.cuda.stream(self.copies):
            return to_device(loaded.result()), self.copies.record_event()
