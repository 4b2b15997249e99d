"""Names a rank that is steadily slower than the others.

A step takes every rank equally long, since they wait for the slowest. So each rank times one block's forward pass.
"""

import socket
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from megatron.core import parallel_state
from torch import distributed

from recipes.backend.device import now
from recipes.files.atomic import write_bytes

STEPS = 20  # from one comparison to the next
SLOWER = 1.1
SLOW_RANK = "logs/rank-{}.slow.txt"


def slowness(own: Sequence[float], others: Sequence[Sequence[float]]) -> float | None:
    """The ratio of the medians, if a rank's quick passes are clearly slower than the usual rank's slow ones."""
    others = [times for times in others if len(times) >= STEPS / 2]
    if len(own) < STEPS / 2 or not others:
        return None
    if statistics.quantiles(own)[0] <= SLOWER * statistics.median(statistics.quantiles(times)[2] for times in others):
        return None
    return statistics.median(own) / statistics.median(map(statistics.median, others))


class Stragglers(pl.Callback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.passes: list[list[Any]] = []  # the events at the start and the end of each step's first
        self.is_due = False

    def on_train_start(self, trainer: pl.Trainer, *args: Any) -> None:
        self.hosts = distributed.new_group(backend="gloo")
        for block in trainer.strategy.megatron_parallel[0].towers[-1].blocks[-1:]:
            block.register_forward_pre_hook(self._begin)  # after FSDP's, which waits for the block's weights
            block.register_forward_hook(self._end, prepend=True)

    def on_train_batch_start(self, *args: Any) -> None:
        self.is_due = True

    def _begin(self, *args: Any) -> None:
        if self.is_due:
            self.start = now()

    def _end(self, *args: Any) -> None:
        if self.is_due:
            self.passes.append([self.start, now()])
            self.is_due = False

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        self.is_due = False
        if trainer.global_step % STEPS:
            return
        times, self.passes = [start.elapsed_time(end) for start, end in self.passes if end.query()], []
        stage, by_rank = parallel_state.get_pipeline_model_parallel_rank(), [(0, times)] * trainer.world_size
        distributed.all_gather_object(by_rank, (stage, times), self.hosts)
        del by_rank[trainer.global_rank]
        if ratio := slowness(times, [theirs for their_stage, theirs in by_rank if their_stage == stage]):
            found = f"rank {trainer.global_rank} on {socket.gethostname()} took {ratio:.2f} times as long as the others"
            file = self.folder / SLOW_RANK.format(trainer.global_rank)
            file.parent.mkdir(exist_ok=True)
            write_bytes(file, f"{found}, in the {STEPS} steps up to step {trainer.global_step}\n".encode())
