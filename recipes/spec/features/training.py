"""A run's length, validation, seed and precision."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.spec.data import Text
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.options import flag, option
from recipes.spec.rules import rule

if TYPE_CHECKING:
    from recipes.spec.plan import Plan

LENGTHS = ("max_steps", "epochs", "max_tokens")  # the options that each say how long a run is


@dataclass(frozen=True)
class Training:
    max_steps: int = option(
        100,
        "optimizer steps to run; follows the size of --data",
        aliases=("-ms", "--max_steps"),
        affects="course",
        inherited="unless given",
    )
    epochs: float | None = option(
        None, "passes over --data; sets --max-steps", least=0.000001, most=100_000, full_size=True, affects="nothing"
    )
    max_tokens: int | None = option(
        None, "tokens to train on, such as 10B; sets --max-steps", most=10**15, full_size=True, affects="nothing"
    )
    val_every: int | None = option(
        None, "validate every N steps, and at the end; about ten times when unset", full_size=True, affects="nothing"
    )
    seed: int = option(1234, "seed of the weights, the data order and the noise", least=0, affects="course")
    precision: str = option(
        "bf16",
        "type of the arithmetic; fp8 keeps bf16 weights",
        choices=("bf16", "fp32", "fp8"),
        aliases=("-c", "--compute_dtype"),
        affects="course",
    )
    grad_precision: str = option(
        "fp32",
        "type in which gradients are summed and reduced; bf16 halves their bytes",
        choices=("fp32", "bf16"),
        affects="course",
    )


@rule
def grad_precision(plan: "Plan") -> Findings:
    """bf16 gradients need bf16 weights. Under FSDP with TP, Megatron would sum fp32 copies of them, and drop those."""
    if plan.training.grad_precision == "bf16":
        if plan.training.precision == "fp32":
            yield "--grad-precision bf16 has no effect on fp32 weights", use(precision="bf16"), "precision"
        elif plan.sharding.fsdp and plan.parallelism.tp > 1:
            yield (
                f"--grad-precision bf16 cannot run with FSDP and --tp {plan.parallelism.tp}",
                use(grad_precision="fp32"),
            )


@rule
def length(plan: "Plan") -> Findings:
    """One of --max-steps, --epochs and --max-tokens sets the length. The last two need something to count."""
    given = [name for name in LENGTHS if plan.was_given(name)]
    if len(given) > 1:
        yield f"{' and '.join(map(flag, given))} both set the length of the run", drop(given[0])
    elif plan.training.max_tokens and not isinstance(plan.data, Text):
        yield f"--max-tokens is for language models, and {plan.model} is none", drop("max_tokens")
    elif given and given != ["max_steps"] and not plan.implied_by("max_steps"):
        yield (
            f"{flag(given[0])} needs --data that can be read and counted",
            f"drop {flag(given[0])}, and give --max-steps",
            "data",
        )


@rule
def validation(plan: "Plan") -> Findings:
    """Validation has one source of samples beside --data, and comes within the run."""
    data, every, steps = plan.data, plan.training.val_every, plan.training.max_steps
    source = "--val-data" if data.val_data else "--val-fraction"
    if not data.is_validated:
        for name in filter(plan.settings.get, ("val_every", "keep_best")):
            yield (
                f"{flag(name)} has no effect without --val-data or --val-fraction",
                drop(name),
                "val_data",
                "val_fraction",
            )
    elif data.val_data and data.val_fraction:
        yield "--val-data and --val-fraction both choose the held-out samples", drop("val_fraction")
    elif not data.path:
        yield (
            f"{source} has no meaning for a run on synthetic batches",
            drop("val_data" if data.val_data else "val_fraction"),
            "data",
        )
    if every and every > steps:
        yield f"--val-every {every} comes after --max-steps {steps}", use(val_every=steps), "max_steps"
