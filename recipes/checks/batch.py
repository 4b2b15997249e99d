"""Rules for the batch."""

from collections.abc import Iterable
from math import lcm

from recipes.estimate.sizer import valid_micro_batches
from recipes.resolving.defaults import revised
from recipes.spec.faults import Findings
from recipes.spec.features.batch import as_fraction
from recipes.spec.features.parallelism import REPLICA_AXES
from recipes.spec.fixes import drop, one_of
from recipes.spec.plan import Plan
from recipes.spec.rules import broken_rules, multiples_beside, rule

SHARE = "per_device_batch_size"
MOST_SHARING = 64  # devices for one sample, in a suggestion


@rule
def global_batch(plan: Plan) -> Findings:
    """The global batch is a multiple of micro batch x data parallel size, and of that x PP under virtual stages."""
    batch, layout, replicas = plan.batch, plan.parallelism, plan.data_parallel_size
    if plan.hardware.num_gpus % layout.replica_size:
        return  # there is no data parallel size yet; `devices` says so
    step = batch.micro_batch_size * replicas
    factors = f"{batch.micro_batch_size} (micro batch) x {replicas} (data parallel)"
    if layout.vp > 1:
        step *= layout.pp
        factors += f" x {layout.pp} (pipeline stages, under --vp)"
    if batch.global_batch_size % step:
        smaller = [count for count in valid_micro_batches(plan) if count < batch.micro_batch_size][-1:]
        yield (
            f"--global-batch-size {batch.global_batch_size} is not a multiple of {factors} = {step}",
            one_of("global_batch_size", multiples_beside(batch.global_batch_size, step))
            | one_of("micro_batch_size", smaller),
            "global_batch_size",
            "num_gpus",
        )


@rule
def per_device_batch(plan: Plan) -> Findings:
    """The batch for each device makes the global batch. A part of a sample needs a layout that splits it."""
    share, count = plan.batch.per_device_batch_size, plan.hardware.num_gpus
    if share is None:
        return
    given = f"--per-device-batch-size {share:g}"
    if plan.was_given("global_batch_size") and not _adds_up(plan):
        total = plan.batch.global_batch_size
        yield f"{given} x {count} (devices) is not --global-batch-size {total}", drop("global_batch_size"), "num_gpus"
        return
    if _adds_up(plan) and plan.implied_by("cp") != "--per-device-batch-size":
        return
    unshared = revised(plan, {SHARE: None})
    known = _broken_rules(unshared)  # those are not this option's doing
    if _adds_up(plan) and _broken_rules(plan) <= known:
        return

    def first_valid(shares: Iterable[float]) -> list[float]:
        for each in shares:
            other = revised(plan, {SHARE: each})
            same_devices = other.hardware.num_gpus in (count, unshared.hardware.num_gpus)
            if same_devices and _adds_up(other) and _broken_rules(other) <= known:
                return [float(f"{each:.6g}")]
        return []

    step = plan.batch.micro_batch_size if plan.was_given("micro_batch_size") else 1
    step *= plan.parallelism.pp if plan.parallelism.vp > 1 else 1
    size = plan.parallelism.replica_size
    multiples = range(max(int(share * size / step) - size, 1), int(share * size / step) + size + 2)
    most = 1 if "cp" in plan.architecture.ruled_out else MOST_SHARING
    splits = (parts for parts in range(1, most + 1) if lcm(count, unshared.hardware.num_gpus) % parts == 0)
    shares = sorted({*(1 / parts for parts in splits), *(each * step / size for each in multiples)})
    nearest = first_valid(each for each in reversed(shares) if each < share)
    nearest += first_valid(each for each in shares if each > share)
    yield (
        f"{given} {_obstacle(plan)}",
        one_of(SHARE, nearest) if nearest else drop(SHARE),
        "num_gpus",
        *REPLICA_AXES,
    )


def _adds_up(plan: Plan) -> bool:
    share = as_fraction(plan.batch.per_device_batch_size or 0)
    return share is not None and share * plan.hardware.num_gpus == plan.batch.global_batch_size


def _broken_rules(plan: Plan) -> set[str]:
    # These two try out other recipes, and would call each other without end.
    return broken_rules(plan, "per-device-batch", "state-fits")


def _obstacle(plan: Plan) -> str:
    share, layout = plan.batch.per_device_batch_size or 0, plan.parallelism
    if _adds_up(plan):
        return f"needs --cp {layout.cp}, which this plan cannot run with"
    if share < 1 and (reason := plan.architecture.ruled_out.get("cp")):
        return f"needs a split sequence, which {plan.model} cannot have: {reason}"
    samples = f"{share:g} x {layout.replica_size} (devices) = {share * layout.replica_size:g} samples"
    rounds = f" x {layout.pp} (pipeline stages, under --vp)" if layout.vp > 1 else ""
    multiple = f"{plan.batch.micro_batch_size} (micro batch){rounds}"
    return f"on {plan.hardware} gives a replica {samples}, which is not a multiple of {multiple}"
