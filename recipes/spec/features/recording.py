"""What a run records beside its metrics: loggers, samples and profiles. And which of its steps are timed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from recipes.spec.data import Captioned
from recipes.spec.faults import Findings, either, shown
from recipes.spec.fixes import drop, use
from recipes.spec.options import flag, option
from recipes.spec.rules import rule

if TYPE_CHECKING:
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings

SAMPLE_OPTIONS = ("sample_prompt", "sample_every", "sample_steps", "sample_image")
REPLY_TOKENS = 64
PROFILED_STEPS = 3
MOST_WARM_UP = 10
T = TypeVar("T")


@dataclass(frozen=True)
class Recording:
    affects = "nothing"

    tensorboard: bool = option(False, "write metrics for TensorBoard in the run folder", aliases=("-tb",))
    wandb: bool = option(False, "send metrics to Weights & Biases", aliases=("-wd",))
    wandb_project: str | None = option(None, "its project", aliases=("-wdp", "--wandb_prj_name"))
    wandb_name: str | None = option(None, "its name for the run", aliases=("-wdj", "--wandb_job_name"))
    sample_prompt: tuple[str, ...] = option(
        (), "make an image, a clip or a reply from this as the run goes; give it again for more", placeholder="TEXT"
    )
    sample_every: int | None = option(None, "sample every N steps, and not only before the first and after the last")
    sample_steps: int | None = option(None, "a sample's denoising steps; or the most tokens of a reply (64)", most=1000)
    sample_image: str | None = option(None, "the image that the prompts ask about, or edit", path=True)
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


def imply_profile(settings: "Settings") -> None:
    start, stop = settings["profile_start"], settings["profile_stop"]
    if start or stop:
        stop = stop or min(start + PROFILED_STEPS - 1, settings["max_steps"])
        start = start or max(stop - PROFILED_STEPS + 1, 1)
        settings.imply("profile_steps", f"{start}-{stop}", "--profile-start and --profile-stop")


@rule
def record_details(plan: "Plan") -> Findings:
    """A setting of a record needs that record on."""
    settings = plan.settings
    for name, record in {
        "wandb_project": "wandb",
        "wandb_name": "wandb",
        "memory_profile_dir": "memory_profile",
    }.items():
        if settings[name] and not settings[record]:
            yield f"{flag(name)} has no effect without {flag(record)}", use(**{record: True}), record
    for name in filter(settings.get, ("profile_start", "profile_stop")):
        if plan.was_given("profile_steps"):
            yield f"{flag(name)} and --profile-steps both choose the steps", drop(name)
    profilers = {
        "profile_steps": ("torch_profile", "nsys"),
        "profile_ranks": ("torch_profile", "nsys", "memory_profile"),
    }
    for name, records in profilers.items():
        if settings[name] and not any(settings[record] for record in records):
            yield f"{flag(name)} has no effect without {either(map(flag, records))}", use(torch_profile=True), *records


@rule
def profile_range(plan: "Plan") -> Findings:
    """A profile covers one range of the run's steps, on ranks that the run has."""
    records, steps, ranks = plan.records, plan.training.max_steps, plan.hardware.num_gpus
    if text := records.profile_steps:
        chosen = spans(text)
        if len(chosen) != 1 or not 1 <= chosen[0][0] <= chosen[0][-1] <= steps:
            message = f"--profile-steps {shown(text)} is not one range within the steps 1 to {steps}"
            yield message, use(profile_steps=f"{max(steps - 2, 1)}-{steps}"), "max_steps"
    if (text := records.profile_ranks) and text.strip().lower() != "all":
        chosen = spans(text)
        if not chosen or max(span[-1] for span in chosen) >= ranks:
            yield (
                f"--profile-ranks {shown(text)} is not a list of ranks from 0 to {ranks - 1}",
                use(profile_ranks="0"),
                "num_gpus",
            )


@rule
def one_profiler(plan: "Plan") -> Findings:
    """nsys and torch's profiler both need CUPTI, which serves one of them at a time."""
    if plan.records.nsys and plan.records.torch_profile:
        yield "--nsys and --torch-profile cannot share CUDA's profiling interface", drop("torch_profile")


@rule
def sampling(plan: "Plan") -> Findings:
    """Sampling has prompts, comes within a run on real data, and has a model that can take them."""
    records, steps = plan.records, plan.training.max_steps
    if not records.sample_prompt:
        for name in filter(plan.settings.get, SAMPLE_OPTIONS):
            yield f"{flag(name)} has no effect without --sample-prompt", drop(name), "sample_prompt"
        return
    if not plan.data.path:
        yield "--sample-prompt has no meaning for a run on synthetic batches", drop("sample_prompt"), "data"
    if isinstance(plan.data, Captioned) and not plan.architecture.published():
        yield f"diffusers has no pipeline that samples {plan.model}", drop("sample_prompt")
    if plan.settings.get("references") and not records.sample_image:
        yield "a sample of this run needs an image to start from", "give --sample-image FILE", "sample_image"
    if records.sample_image and "vision" not in plan.architecture.towers and not plan.settings.get("references"):
        yield f"{plan.model} has no vision tower to look at --sample-image", drop("sample_image")
    if records.sample_every and records.sample_every > steps:
        message = f"--sample-every {records.sample_every} comes after --max-steps {steps}"
        yield message, use(sample_every=steps), "max_steps"
