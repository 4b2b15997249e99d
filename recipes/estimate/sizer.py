"""`--micro-batch-size auto`: the largest micro batch that fits, within the same global batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isqrt

from recipes.estimate.peak import USABLE, peak
from recipes.spec.devices import GB, size
from recipes.spec.faults import refusal
from recipes.spec.plan import IMPLIED, P, Plan


@dataclass(frozen=True)
class Rounding:
    multiple: int = 1
    power_of_two: bool = False

    def allows(self, count: int) -> bool:
        return count % self.multiple == 0 and not (self.power_of_two and count & (count - 1))

    def down(self, count: int) -> int:
        """The largest allowed size up to `count`, or 0."""
        count = (1 << count.bit_length() >> 1) if self.power_of_two else count - count % self.multiple
        return count if self.allows(count) else 0


def with_micro_batch(plan: P, count: int) -> P:
    return replace(plan, batch=replace(plan.batch, micro_batch_size=count))


def valid_micro_batches(plan: Plan) -> list[int]:
    """The micro batch sizes that divide the global batch under this layout, smallest first."""
    layout = plan.parallelism
    most, rest = divmod(plan.batch.global_batch_size, plan.data_parallel_size * (layout.pp if layout.vp > 1 else 1))
    small = [] if rest else [count for count in range(1, isqrt(most) + 1) if most % count == 0]
    return sorted({*small, *(most // count for count in small)})


def sized(
    plan: P,
    capacity: float | None = None,
    rounding: Rounding | None = None,
    measured: tuple[Callable[[int], float], str] | None = None,
) -> P:
    """The plan with the largest micro batch that fits `capacity`.

    `measured` replaces the estimate: it is a function from a micro batch to its bytes, and a name for where that comes
    from.
    """
    memory_gb, valid = plan.hardware.gpu_memory_gb, valid_micro_batches(plan)
    needs, source = measured or (lambda count: peak(with_micro_batch(plan, count)).total, "the estimate")
    if not valid:
        return plan  # the rules name what is wrong with the batch
    if not (capacity := capacity or USABLE * (memory_gb or 0) * GB):
        message = f"--micro-batch-size auto does not know the memory of {plan.hardware.gpu}"
        raise refusal("auto-batch", message, "give --capacity, or a number")
    if not (allowed := [count for count in valid if (rounding or Rounding()).allows(count)]):
        message = f"no micro batch with that rounding divides the {valid[-1]} samples that a replica takes at once"
        raise refusal("auto-batch", message, "change --global-batch-size, or drop the rounding")
    if not (fitting := [count for count in allowed if needs(count) <= capacity]):
        least = f"a micro batch of {allowed[0]} needs {size(needs(allowed[0]))}, by {source}"
        raise refusal("auto-batch", f"{least}, and the capacity is {size(capacity)}", "--recompute full, or more GPUs")
    origin = {"micro_batch_size": f"{IMPLIED}{source}, for a capacity of {size(capacity)}"}
    return replace(with_micro_batch(plan, fitting[-1]), origins=tuple((dict(plan.origins) | origin).items()))
