"""What every published model's adapter shares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

import torch
from safetensors import safe_open
from torch import nn

from recipes.backend.hf.links import Link, Links
from recipes.spec.architecture import Published
from recipes.spec.plan import Plan
from recipes.stored.published import Source


@dataclass(frozen=True)
class Request:
    """What to sample."""

    prompt: str
    seed: int
    steps: int | None = None  # of denoising, or new tokens
    image: str | None = None


class Lazy(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]


class PublishedModel:
    """The model in its library, with the config of the weights that a run started from, or else the preset's."""

    # Where the library saves a tensor under another name than it gives it in memory, by prefix.
    stored_prefixes: ClassVar[Mapping[str, str]] = {}
    buffers: Sequence[str] = ()  # the stored tensors that are no weights, and that `adopt` needs

    def __init__(self, plan: Plan, config: Mapping[str, Any] | None) -> None:
        self.plan, self.published, self.given_config = plan, published_of(plan), config
        self.dtype = torch.float32 if plan.training.precision == "fp32" else torch.bfloat16

    def make(self) -> nn.Module:
        raise NotImplementedError

    def links(self) -> Links:
        raise NotImplementedError

    def full_config(self) -> dict[str, Any]:
        """The model's config, with the library's defaults filled in."""
        raise NotImplementedError

    def adopt(self, network: nn.Module, spare: Mapping[str, torch.Tensor]) -> None:
        """Give our network what no weight holds: settings of the config, and the buffers among the spare tensors."""

    def stored_tensors(self, source: Source) -> dict[str, Lazy]:
        """Each tensor under its `stored_name`. Each opens its file anew, so that the pages leave with the tensor."""
        stored = {self.stored_name(name): each for name, each in source.tensors().items()}
        found = {name: Lazy(each.entry.shape, partial(_read, each.file, each.key)) for name, each in stored.items()}
        if source.is_single_file:
            converted = self.from_single_file({name: each.load() for name, each in found.items()})
            return {name: Lazy(tuple(each.shape), each.detach) for name, each in converted.items()}
        return found

    def as_stored(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The tensors of whole blocks, as the library's files have them."""
        return {self.stored_name(name): tensor for name, tensor in tensors.items()}

    def from_single_file(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Tensors under the names of the model's makers, as the library has them."""
        raise NotImplementedError

    def kohya_layers(self, part: str) -> dict[str, list[str]]:
        """The layers that can take adapters under kohya's names, each with those of the library that it stacks."""
        raise NotImplementedError

    def save_config(self, folder: Path, dtype: torch.dtype) -> list[str]:
        """Write all that an export holds but its tensors. Returns what had to be left out."""
        raise NotImplementedError

    def save_adapters(self, folder: Path, adapters: dict[str, torch.Tensor], trained: dict[str, torch.Tensor]) -> None:
        """Write LoRA's tensors in the library's layout.

        `adapters` are `MODULE.lora_A.weight` and `lora_B`, all of one rank and scale 1. `trained` are weights that were
        trained in full.
        """
        raise NotImplementedError

    def save_text_encoders(self, folder: Path, changes: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
        """Write an image model's text encoders, with these changes added to the weights of their layers."""
        raise NotImplementedError

    def sample(self, export: Path, request: Request) -> Any:
        """Sample from an export. Returns text, or the frames of an image or a clip."""
        raise NotImplementedError

    @cached_property
    def skeleton(self) -> Any:
        with torch.device("meta"):
            return self.make()

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self.skeleton.named_parameters()}

    @cached_property
    def linked(self) -> list[Link]:
        return [link for link in self.links() if link.theirs in self.shapes]

    @cached_property
    def joined(self) -> dict[str, list[str]]:
        """For each tensor of ours, those of the library that it holds, in the order of --lora-separate's adapters."""
        found: dict[str, list[str]] = {}
        for link in self.linked:
            found.setdefault(link.ours, []).append(link.theirs)
        return found

    def first_row(self, link: Link) -> int:
        """Where the rows for this link start, in the first matrix of our adapter."""
        tuning = self.plan.tuning
        return tuning.lora_rank * self.joined[link.ours].index(link.theirs) if tuning.lora_separate else 0

    def stored_name(self, name: str) -> str:
        old = next((prefix for prefix in self.stored_prefixes if name.startswith(prefix)), None)
        return self.stored_prefixes[old] + name.removeprefix(old) if old else name


def is_in(part: str, name: str) -> bool:
    """Whether a tensor belongs to one of `Published.parts`. All belong to the empty one."""
    return not part or name.startswith(f"{part}.")


def within(part: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(f"{part}."): tensor for name, tensor in tensors.items() if is_in(part, name)}


def _read(file: Path, key: str) -> torch.Tensor:
    return safe_open(file, "pt").get_tensor(key)


def published_of(plan: Plan) -> Published:
    published = plan.architecture.published()
    assert published, "the rules refuse to import or export a model that neither library has"
    return published


def published_model(plan: Plan, config: Mapping[str, Any] | None = None) -> PublishedModel:
    return resolve_name(published_of(plan).backend)(plan, config)
