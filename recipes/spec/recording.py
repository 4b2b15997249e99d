"""What a run records beside its metrics: loggers, samples and profiles. And which of its steps are timed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from recipes.spec.options import option

SAMPLE_OPTIONS = ("sample_prompt", "sample_every", "sample_steps", "sample_image")
REPLY_TOKENS = 64
PROFILED_STEPS = 3
MOST_WARM_UP = 10
T = TypeVar("T")


@dataclass(frozen=True)
class Recording:
    tensorboard: bool = option(False, "write metrics for TensorBoard in the run folder", aliases=("-tb",))
    wandb: bool = option(False, "send metrics to Weights & Biases", aliases=("-wd",))
    wandb_project: str | None = option(None, "its project", aliases=("-wdp", "--wandb_prj_name"))
    wandb_name: str | None = option(None, "its name for the run", aliases=("-wdj", "--wandb_job_name"))
    sample_prompt: tuple[str, ...] = option(
        (), "make an image, a clip or a reply from this as the run goes; give it again for more", placeholder="TEXT"
    )
    sample_every: int | None = option(None, "sample every N steps, and not only before the first and after the last")
    sample_steps: int | None = option(None, "a sample's denoising steps; or the most tokens of a reply (64)", most=1000)
    sample_image: str | None = option(None, "the image that the prompts ask about", path=True)
    nsys: bool = option(
        False, "profile with Nsight Systems, with NVTX ranges", needs="gpu", aliases=("-en", "--enable_nsys")
    )
    torch_profile: bool = option(False, "write a trace with torch's profiler")
    profile_steps: str | None = option(None, "the steps that either covers, as 5-7; the last three when unset")
    profile_start: int | None = option(None, "the first of those steps", aliases=("-pss", "--profiling_start_step"))
    profile_stop: int | None = option(None, "the last of those steps", aliases=("-pso", "--profiling_stop_step"))
    profile_ranks: str | None = option(
        None, "the ranks to profile, as 0,4-7 or all; when unset, rank 0, and all for memory snapshots"
    )
    memory_profile: bool = option(
        False,
        "save a snapshot of CUDA's allocations when the run ends or fails",
        needs="gpu",
        aliases=("-em", "--enable_memory_profile"),
    )
    memory_profile_dir: str | None = option(
        None,
        "where the snapshots go; the run folder when unset",
        path=True,
        needs="gpu",
        aliases=("-mp", "--memory_profile_out_path"),
    )

    def profiled_steps(self, max_steps: int) -> range:
        if not (self.nsys or self.torch_profile):
            return range(0)
        last = range(max(max_steps - PROFILED_STEPS, 0) + 1, max_steps + 1)
        return [*spans(self.profile_steps or ""), last][0]

    def profiles(self, rank: int) -> bool:
        listed = self.profile_ranks or "0"
        return listed.strip().lower() == "all" or any(rank in span for span in spans(listed))


def spans(text: str) -> list[range]:
    """Parse `0,4-7` as ranges that include their ends. The list is empty if any part is not of that form."""
    found = [re.fullmatch(r"\s*(\d{1,10})(?:\s*[-:]\s*(\d{1,10}))?\s*", item) for item in text.split(",")]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) if each else range(0) for each in found]
    return ranges if all(ranges) else []


def past_warm_up(steps: Sequence[T]) -> Sequence[T]:
    """The steps after warm-up, which is a quarter of a short run and ten steps of a long one."""
    return steps[min(max(len(steps) // 4, 1), MOST_WARM_UP) :]
