"""What follows from the size of --data: the batch, the steps and the warm-up, and the lengths for the estimate."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil
from typing import Any

from recipes.estimate.peak import fits
from recipes.resolving.course import BY_SIZE, Course
from recipes.resolving.data import measured
from recipes.spec.data import Captioned, Lengths
from recipes.spec.features.tuning import trains_only_the_projector
from recipes.spec.plan import P, Plan
from recipes.spec.settings import Implied

MOST_FEATURES = 50 * 10**9  # bytes on disk, up to which samples are encoded once without being asked to


def with_length(plan: P, implied: Implied, again: Callable[[], P], course: Course | None) -> P:
    """Add to `implied`, which `again` resolves. What a resumed run has put there stays."""
    found = measured(plan) if plan.data.path else {}
    if plan.data.varies_in_size and found.get("tokens") and not found["longest"] and not fits(plan):
        # A large set of chats, whose lengths are worth the time to measure only now.
        found = found | {name: value for name, value in measured(plan, exact=True).items() if value}
    sequences = found.get("sequences")
    if course:
        for name, value in course.options.items():
            if name != "lr" or not trains_only_the_projector(plan.tuning.freeze):
                implied.setdefault(name, (value, course.name))
        usual = plan.batch.global_batch_size
        batch = course.batch_for(sequences, usual) if sequences else course.batch or usual
        implied.setdefault("global_batch_size", (batch, course.name if batch == course.batch else BY_SIZE))
        plan = again()
    if not plan.was_given("max_steps") and (steps := _steps(plan, found, course)):
        implied.setdefault("max_steps", steps)
        plan = again()
    if course:
        steps_run, optimizer = plan.training.max_steps, plan.optimizer
        warmup = min(ceil(round(course.warmup_ratio * steps_run, 6)), course.most_warmup, steps_run - 1)
        implied.setdefault("warmup_steps", (warmup, course.name))
        if optimizer.lr_schedule != "constant":
            implied.setdefault("min_lr", (float(f"{course.floor * optimizer.lr:.6g}"), course.name))
        plan = again()
    # Encoding all samples first is less work as soon as the run makes one pass over them.
    is_raw = isinstance(plan.data, Captioned) and not (plan.data.encoded or plan.custom.customize)
    if (
        course
        and is_raw
        and sequences
        and sequences <= plan.training.max_steps * plan.batch.global_batch_size
        and sequences * plan.architecture.sample_bytes(plan.data) <= MOST_FEATURES
    ):
        implied.setdefault("encode_once", (True, BY_SIZE))
        plan = again()
    longest, tokens = found.get("longest") if plan.data.varies_in_size else None, found.get("tokens")
    mean = ceil(tokens / sequences) if longest and tokens and sequences else None
    return replace(plan, lengths=Lengths(longest, mean, found.get("most_image_tokens")))


def _steps(plan: Plan[Any, Any], found: dict[str, int | None], course: Course | None) -> tuple[int, str] | None:
    """The number of steps, and the reason for it. None if that takes figures which are not known."""
    training, batch, sequences = plan.training, plan.batch.global_batch_size, found.get("sequences")
    if training.max_tokens:
        each = getattr(plan.data, "seq_length", None)
        if (tokens := found.get("tokens")) and sequences:  # chats, whose padding does not count
            each = tokens / sequences
        elif plan.data.varies_in_size:
            return None
        return (
            (min(ceil(round(training.max_tokens / each / batch, 6)), 2**31 - 1) or 1, "--max-tokens") if each else None
        )
    if sequences and training.epochs:
        return max(ceil(round(training.epochs * sequences / batch, 6)), 1), "--epochs"
    return (course.steps_for(sequences, batch), BY_SIZE) if sequences and course else None
