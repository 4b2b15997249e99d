"""The micro batch and the global batch."""

from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import TYPE_CHECKING

from recipes.spec.options import option
from recipes.spec.rules import round_up

if TYPE_CHECKING:
    from fractions import Fraction

    from recipes.spec.settings import Settings

AUTO = "auto"


@dataclass(frozen=True)
class Batch:
    micro_batch_size: int = option(
        1,
        "samples in one forward pass of one replica; auto takes the most that fit",
        words=(AUTO,),
        most=2**20,
        full_size=True,
        aliases=("-mb", "--micro_batch_size"),
        affects="method",
    )
    global_batch_size: int = option(
        1,
        "samples in one optimizer step",
        full_size=True,
        aliases=("-gb", "--global_batch_size"),
        affects="course",
        inherited="unless given",
    )
    per_device_batch_size: float | None = option(
        None,
        "the global batch over the number of devices; at 0.25, four devices split the sequence of each sample",
        least=0.0019,
        most=2**20,
        full_size=True,
        affects="nothing",
    )


@cache
def as_fraction(number: float) -> "Fraction | None":
    """The fraction that a decimal stands for, as 0.333 does for a third."""
    from fractions import Fraction  # few plans need it

    fractions = (Fraction(round(number * parts), parts) for parts in range(1, 513))
    return next((each for each in fractions if abs(each - number) <= min(number, 1) / 900), None)


def imply_sharing(settings: "Settings") -> None:
    """Raise CP for a --per-device-batch-size of 1/k, until a replica is a multiple of k devices."""
    share = settings["per_device_batch_size"] and as_fraction(settings["per_device_batch_size"])
    if share and share.numerator == 1 and "cp" not in settings.architecture.ruled_out:
        cp = settings["cp"] * (share * settings["tp"] * settings["pp"] * settings["cp"]).denominator
        if settings.given.get("num_gpus", 0) % (cp * settings["tp"] * settings["pp"]) == 0:
            settings.imply("cp", cp, "--per-device-batch-size")


def imply_batch(settings: "Settings") -> None:
    # A full preset keeps its work per GPU. A twin keeps its batch, so that its losses compare across layouts.
    wanted = settings["global_batch_size"]
    if not settings.is_tiny:
        wanted = max(wanted * settings["num_gpus"] // settings.defaults["num_gpus"], 1)
    replicas = max(settings["num_gpus"] // (settings["tp"] * settings["pp"] * settings["cp"]), 1)
    multiple = replicas * (settings["pp"] if settings["vp"] > 1 else 1)
    reason = "--global-batch-size" if "global_batch_size" in settings.given else ""
    if reason:
        wanted = settings["global_batch_size"]
    elif share := settings["per_device_batch_size"]:
        wanted, reason = max(round((as_fraction(share) or share) * settings["num_gpus"]), 1), "--per-device-batch-size"
    elif "global_batch_size" in settings.found:
        wanted, reason = settings.found["global_batch_size"]
    if reason:
        settings.imply("micro_batch_size", gcd(settings["micro_batch_size"], max(wanted // multiple, 1)), reason)
    wanted = round_up(wanted, settings["micro_batch_size"] * multiple)
    settings.imply("global_batch_size", wanted, reason or "the layout")
