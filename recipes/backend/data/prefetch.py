"""Loads batches, and moves them to the device, while the ones before them are trained on."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from recipes.files.text import DataError

PATIENCE = 600  # seconds


def to_device(batch: dict[str, Any]) -> dict[str, Any]:
    """Start moving a batch's tensors to the device."""
    return {
        name: value.cuda(non_blocking=True) if isinstance(value, torch.Tensor) else value
        for name, value in batch.items()
    }


def prefetched(batches: Iterator[dict[str, Any]], ahead: int, source: str) -> Generator[dict[str, Any], None, None]:
    """Yield the endless `batches` on the device, loading `ahead` of them on a thread.

    An error is raised when its batch is due.
    """
    device, copies = torch.cuda.current_device(), torch.cuda.Stream()

    def fetch() -> tuple[dict[str, Any], Any]:
        torch.cuda.set_device(device)  # each thread has its own
        with torch.cuda.stream(copies):
            return to_device(next(batches)), copies.record_event()

    thread = ThreadPoolExecutor(1, "prefetch")
    coming = deque(thread.submit(fetch) for _ in range(ahead))
    try:
        while True:
            coming.append(thread.submit(fetch))
            if not wait([coming[0]], PATIENCE).done:
                raise DataError(f"{source} gave no batch for {PATIENCE} seconds; is its file system answering?")
            batch, copied = coming.popleft().result()
            torch.cuda.current_stream().wait_event(copied)  # the device waits for it, and the host goes on
            for value in batch.values():
                if isinstance(value, torch.Tensor):
                    value.record_stream(torch.cuda.current_stream())  # or the next copy could reuse its memory
            yield batch
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
