"""The Plan: everything about a training run except where it is launched, as frozen data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, Self

from recipes.spec.architecture import Architecture
from recipes.spec.data import Data, Lengths
from recipes.spec.features.batch import Batch
from recipes.spec.features.communication import Communication
from recipes.spec.features.custom import Custom
from recipes.spec.features.fsdp import Sharding
from recipes.spec.features.hardware import Hardware
from recipes.spec.features.kernels import TORCHS_FP8, Kernels, fp8_library
from recipes.spec.features.memory import Memory
from recipes.spec.features.optimizer import Optimizer
from recipes.spec.features.parallelism import Parallelism
from recipes.spec.features.recording import Recording
from recipes.spec.features.saving import Saving
from recipes.spec.features.training import Training
from recipes.spec.features.tuning import Tuning
from recipes.spec.options import TE, Affects, Option, options_of

if TYPE_CHECKING:  # Python's own TypeVar takes a default only from 3.13
    from typing_extensions import TypeVar

    A = TypeVar("A", bound=Architecture, covariant=True, default=Architecture)
    D = TypeVar("D", bound=Data, covariant=True, default=Data)
else:
    from typing import TypeVar

    A, D = TypeVar("A"), TypeVar("D")

SHARED_PARTS: dict[str, type] = {
    "hardware": Hardware,
    "parallelism": Parallelism,
    "sharding": Sharding,
    "communication": Communication,
    "batch": Batch,
    "training": Training,
    "optimizer": Optimizer,
    "kernels": Kernels,
    "memory": Memory,
    "tuning": Tuning,
    "saving": Saving,
    "records": Recording,
    "custom": Custom,
}
# How an origin starts.
GIVEN, IMPLIED, DETECTED = "given", "implied by ", "detected"
TO_FIT = "the memory of the GPU"  # what implies the choices that make a plan fit


@dataclass(frozen=True)
class Plan(Generic[A, D]):
    """The fields of plan.json, with every default resolved. Rules, estimates and the backend read this."""

    family: str
    model: str
    architecture: A
    hardware: Hardware
    parallelism: Parallelism
    sharding: Sharding
    communication: Communication
    batch: Batch
    training: Training
    optimizer: Optimizer
    kernels: Kernels
    memory: Memory
    tuning: Tuning
    saving: Saving
    records: Recording
    data: D
    custom: Custom = field(default=Custom(), kw_only=True)
    lengths: Lengths = field(default=Lengths(), kw_only=True)  # of --data, for the estimate
    # (option, where its value came from), for values that are not plain defaults. Origins count in equality, because
    # a value that was given may be refused where the same value as a default is not.
    origins: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "origins", tuple(sorted(self.origins)))

    @property
    def values(self) -> "Plan[A, D]":
        """The plan without its origins. Two plans with equal values train alike."""
        return replace(Plan(**vars(self)), origins=())

    @property
    def data_parallel_size(self) -> int:
        return max(self.hardware.num_gpus // self.parallelism.replica_size, 1)

    @property
    def settings(self) -> dict[str, Any]:
        """The value of every option, by keyword."""
        return {option.name: value for option, value in self._options()}

    def changed(self, wanted: Callable[[Option], object]) -> dict[str, Any]:
        """The settings that differ from their plain defaults, among the options that `wanted` accepts."""
        return {option.name: value for option, value in self._options() if wanted(option) and value != option.default}

    def affecting(self, *kinds: Affects) -> dict[str, Any]:
        """The settings of the options that affect any of these."""
        return {option.name: value for option, value in self._options() if option.affects in kinds}

    @property
    def fp8_library(self) -> str | None:
        return fp8_library(self.training.precision, self.kernels.library, self.architecture)

    def needing(self, *requirements: str) -> dict[str, Any]:
        """The settings that need any of these requirements, which are "gpu" and "transformer_engine"."""
        found = self.changed(lambda option: option.needs in requirements)
        if self.fp8_library == "torch" and "gpu" not in requirements:
            found = {name: value for name, value in found.items() if (name, value) != ("fp8_recipe", TORCHS_FP8)}
        elif self.fp8_library:
            found = {"precision": "fp8"} | found
        if TE in requirements and self.kernels.library == "te" and not self.implied_by("kernels"):
            found["kernels"] = "te"
        return found

    def origin(self, name: str) -> str:
        return dict(self.origins).get(name, "default")

    def was_given(self, name: str) -> bool:
        return self.origin(name).startswith(GIVEN)

    def implied_by(self, name: str) -> str | None:
        """What made the option take its value, if it was neither given nor a default."""
        origin = self.origin(name)
        return origin.removeprefix(IMPLIED) if origin.startswith(IMPLIED) else None

    def like(self, other: "Plan") -> Self:
        """A plan with the fields of `other` and the class of this one."""
        return replace(self, **vars(other))

    def _options(self) -> Iterator[tuple[Option, Any]]:
        parts = (getattr(self, name) for name in (*SHARED_PARTS, "data"))
        return chain.from_iterable(zip(options_of(part.__class__), vars(part).values(), strict=False) for part in parts)


P = TypeVar("P", bound=Plan)  # for functions that return the class that they are given
