"""Rules for loggers and profiles."""

from recipes.checks.registry import rule
from recipes.spec.faults import Findings, either, shown
from recipes.spec.options import flag
from recipes.spec.plan import Plan
from recipes.spec.recording import spans


@rule
def record_details(plan: Plan) -> Findings:
    """A setting of a record needs that record on."""
    settings = plan.settings
    for name, record in {
        "wandb_project": "wandb",
        "wandb_name": "wandb",
        "memory_profile_dir": "memory_profile",
    }.items():
        if settings[name] and not settings[record]:
            yield f"{flag(name)} has no effect without {flag(record)}", flag(record), record
    for name in filter(settings.get, ("profile_start", "profile_stop")):
        if plan.was_given("profile_steps"):
            yield f"{flag(name)} and --profile-steps both choose the steps", f"drop {flag(name)}"
    profilers = {
        "profile_steps": ("torch_profile", "nsys"),
        "profile_ranks": ("torch_profile", "nsys", "memory_profile"),
    }
    for name, records in profilers.items():
        if settings[name] and not any(settings[record] for record in records):
            yield f"{flag(name)} has no effect without {either(map(flag, records))}", "--torch-profile", *records


@rule
def profile_range(plan: Plan) -> Findings:
    """A profile covers one range of the run's steps, on ranks that the run has."""
    records, steps, ranks = plan.records, plan.training.max_steps, plan.hardware.num_gpus
    if text := records.profile_steps:
        chosen = spans(text)
        if len(chosen) != 1 or not 1 <= chosen[0][0] <= chosen[0][-1] <= steps:
            message = f"--profile-steps {shown(text)} is not one range within the steps 1 to {steps}"
            yield message, f"--profile-steps {max(steps - 2, 1)}-{steps}", "max_steps"
    if (text := records.profile_ranks) and text.strip().lower() != "all":
        chosen = spans(text)
        if not chosen or max(span[-1] for span in chosen) >= ranks:
            yield (
                f"--profile-ranks {shown(text)} is not a list of ranks from 0 to {ranks - 1}",
                "--profile-ranks 0",
                "num_gpus",
            )


@rule
def one_profiler(plan: Plan) -> Findings:
    """nsys and torch's profiler both need CUPTI, which serves one of them at a time."""
    if plan.records.nsys and plan.records.torch_profile:
        yield "--nsys and --torch-profile cannot share CUDA's profiling interface", "drop --torch-profile"
