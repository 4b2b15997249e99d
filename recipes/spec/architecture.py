"""What shared code needs to know about a model, without building it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

from recipes.spec.work import Work


@dataclass(frozen=True)
class Adapted:
    """Inputs plus outputs of a block's linear layers that can take LoRA adapters, by the word in --lora-targets."""

    attention: int = 0
    mlp: int = 0
    modulation: int = 0

    def __bool__(self) -> bool:
        return bool(self.of(()))

    def of(self, targets: tuple[str, ...]) -> int:
        """Those of these targets; of all, if there is none."""
        return sum(getattr(self, target) for target in self.among(targets))

    def among(self, targets: tuple[str, ...]) -> tuple[str, ...]:
        """The targets that it has layers of."""
        return tuple(target for target, count in vars(self).items() if count and (target in targets or not targets))


class Part(NamedTuple):
    """One of our linear layers that holds a published one, or a part of it. Ours may also join several."""

    ours: str  # any name that is the same for all that it joins
    target: str


@dataclass(frozen=True)
class Weights:
    """The parameters of `blocks` identical blocks, counted for one of them; or, with no blocks, loose parameters."""

    name: str
    tower: str
    whole: int = 0  # held in full by every tensor parallel rank
    split: int = 0  # divided among tensor parallel ranks
    experts: int = 0  # divided among expert parallel and expert tensor parallel ranks
    blocks: int = 0
    stage: Literal["first", "last", "spread"] = "first"  # of the pipeline
    adapted: Adapted = Adapted()
    separate: Adapted = Adapted()  # the inputs that --lora-separate adds to those
    shared: int = 0  # the outputs that an adapter of its attention and one of its MLP have in common
    fixed: bool = False  # never trained, like a table of sines
    is_table: bool = False  # a row for each token, in a module that FSDP can gather and free as it does a block

    @property
    def each(self) -> int:
        return self.whole + self.split + self.experts

    @property
    def parameters(self) -> int:
        return self.each * max(self.blocks, 1)


def indivisible(name: str, value: int, by: str, divisor: int) -> Iterator[str]:
    """A flaw, unless the divisor divides the value. `by` says what the divisor is."""
    if value % divisor:
        yield f"{name} {value} is not a multiple of {divisor} ({by})"


def linear(inputs: int, outputs: int) -> int:
    """Parameters of a linear layer with a bias."""
    return (inputs + 1) * outputs


@dataclass(frozen=True)
class Published:
    """An architecture as transformers or diffusers has it."""

    backend: str  # the class that links its tensors to ours, as MODULE:CLASS
    config: Mapping[str, Any]  # what its config.json must say
    subfolder: str | None = None  # of a diffusers pipeline
    spare: int = 0  # its parameters that training does not use
    within: str | None = None  # the key of its config in that of a larger model, which may be given in its place
    # Any other key of the library's config must have its default, but for these two kinds, in any section.
    free: frozenset[str] = frozenset()  # they are followed, or do not bear on training
    derived: Mapping[str, Any] = field(default_factory=dict)  # they may hold what the library derives for None
    parts: tuple[str, ...] = ("",)  # the subfolders of a model that is several networks with one config
    is_own_class: bool = False  # training runs in the library's class, which follows all of the config

    @property
    def stem(self) -> str:
        """What the library calls its files of weights."""
        return "diffusion_pytorch_model" if self.subfolder else "model"


@dataclass(frozen=True)
class Architecture(ABC):
    """A model's dimensions. plan.json stores the fields of each subclass."""

    # The class that trains this architecture, as MODULE:CLASS. A module alone stands for its class `Model`.
    backend: ClassVar[str]
    # Options that the model can run only at their defaults, each with the reason.
    unsupported: ClassVar[Mapping[str, str]] = {}
    # The options marked `offered` that its adapter hands on, and "fp8" if it has Transformer Engine's layers.
    offers: ClassVar[frozenset[str]] = frozenset()
    # The towers whose compiled blocks make the outputs of norms and activation functions again in backward.
    frugal_towers: ClassVar[tuple[str, ...]] = ()
    # Whether a block may normalize its MLP's output, as Gemma's do. Backward then needs that output.
    norms_outputs: ClassVar[bool] = False

    # By target, how the names of the published layers end that can take adapters. A pattern is one layer of ours.
    adaptable: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # The targets that LoRA cannot do without, each with the reason.
    needed_targets: ClassVar[Mapping[str, str]] = {}

    # The fields that --num-layers and --hidden-size stand for, where it has such.
    size_fields: ClassVar[Mapping[str, str]] = {}
    is_resizable: ClassVar[bool] = True
    # Whether such a model from --init-from trains in its library's class, unless the options need Megatron's layers.
    prefers_own_class: ClassVar[bool] = False

    @abstractmethod
    def weights(self) -> tuple[Weights, ...]:
        """Every parameter of the model, in the order of the forward pass."""

    @abstractmethod
    def count_work(self, data: Any, work: Mapping[str, Work]) -> None:
        """Add one rank's FLOPs and saved activations, for one sample, to the `Work` of each group of weights."""

    def published(self) -> Published | None:
        """The architecture as transformers or diffusers has it.

        None if neither does; it then has no import or export.
        """
        return None

    def following(self, config: Mapping[str, Any]) -> Self:
        """This architecture with the dimensions of a published config, whose defaults have been filled in."""
        return self

    def parts_of(self, layer: str) -> list[Part]:
        """Where the adapter of a published layer goes. Empty if it has no place."""
        for target, patterns in self.adaptable.items():
            for pattern in patterns:
                if block := re.fullmatch(rf"(.*\.\d+\.(?:.*\.)?)(?:{pattern})", layer):
                    return [Part(block[1] + pattern, target)]
        return []

    def tower_of(self, layer: str) -> str:
        """The tower that a published layer is in."""
        return self.towers[-1]

    def flaws(self) -> Iterator[str]:
        """Why these dimensions cannot be built. Nothing else is asked of an architecture that has flaws."""
        return iter(())

    @property
    def ruled_out(self) -> Mapping[str, str]:
        """`unsupported`, with whatever these dimensions add to it."""
        return self.unsupported

    def compile_obstacle(self) -> str | None:
        """Why its blocks cannot be compiled in any layout."""
        return None

    def sample_bytes(self, data: Any) -> int:
        """The bytes of one sample as it is loaded, where those are worth counting."""
        return 0

    def split_dimensions(self) -> dict[str, int]:
        """Sizes that the tensor parallel size must divide, by name."""
        return {}

    def fp8_sides(self, data: Any, layout: Any) -> dict[str, int]:
        """The sides of one rank's FP8 products that an option could make odd, each under a name for that size."""
        return {}

    def expert_dimensions(self) -> tuple[int, int] | None:
        """The number of routed experts and their hidden size, if the model has any."""
        return None

    def for_data(self, data: Any) -> Self:
        """The variant that trains on this data."""
        return self

    def implications(self, settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
        """The options that follow from others for this model: each name, its value and the reason."""
        return iter(())

    @cached_property
    def groups(self) -> tuple[Weights, ...]:
        return self.weights()

    @property
    def parameters(self) -> int:
        return sum(weights.parameters for weights in self.groups)

    @property
    def pipeline_layers(self) -> int:
        return sum(weights.blocks for weights in self.groups if weights.stage == "spread")

    @property
    def towers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(weights.tower for weights in self.groups))
