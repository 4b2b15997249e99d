"""The weights of a model that trains in transformers' own class, to and from the form in which they are stored."""

from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from recipes.backend.hf.base import Lazy
from recipes.backend.hf.language import PublishedLanguage
from recipes.backend.hf.links import Link, Links
from recipes.backend.patches.transformers import Convert, conversions
from recipes.models.hf_text import is_within
from recipes.models.hf_text.library import make, model_class, read_config
from recipes.stored.hub import COMPANIONS, PROCESSORS
from recipes.stored.published import Source, with_added_tokens
from recipes.stored.weights import WeightsError


class PublishedHuggingFace(PublishedLanguage):
    plan: Any
    companions = (*COMPANIONS, *PROCESSORS)

    @cached_property
    def stored_config(self) -> Mapping[str, Any]:
        return with_added_tokens(dict(self.published.config), self.plan.data.added_tokens)

    def network_class(self) -> Any:
        return model_class(read_config(self.stored_config))

    def make(self) -> nn.Module:
        return make(self.stored_config, self.dtype)

    @cached_property
    def buffers(self) -> list[str]:  # type: ignore[override]
        stored = self.skeleton.state_dict()
        return [name for name, _ in self.skeleton.named_buffers() if name in stored]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        kept = {*dict(self.skeleton.named_parameters()), *self.buffers}  # and so not a tied output layer
        return {name: tuple(each.shape) for name, each in self.skeleton.state_dict().items() if name in kept}

    def links(self) -> Links:
        names = (name for name, _ in self.skeleton.named_parameters())
        return (
            Link(name, f"{self.plan.architecture.tower_of(name)}.model.{name}")
            for name in names
            if not is_within(name, self.plan.architecture.unused)
        )

    def adopt(self, network: nn.Module, spare: Mapping[str, Tensor]) -> None:
        for name in spare.keys() & self.buffers:
            getattr(network, "whole", [network])[0].model.get_buffer(name).copy_(spare[name])

    @cached_property
    def _transposed(self) -> set[str]:
        return {f"{name}.weight" for name, layer in self.skeleton.named_modules() if hasattr(layer, "was_transposed")}

    def stored_tensors(self, source: Source) -> dict[str, Lazy]:
        """Like the library, it passes over tensors that the model has no place for, such as a second head."""
        stored = super().stored_tensors(source)

        def converted(convert: Convert, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
            return {name: each.T if name in self._transposed else each for name, each in convert(read).items()}

        latest = lru_cache(maxsize=1)(partial(converted, read=lambda key: stored[key].load()))  # one may make several
        try:
            found = {
                name: Lazy(tuple(tensor.shape), partial(lambda *key: latest(key[0])[key[1]], convert, name))
                for convert in conversions(self.skeleton, stored)
                for name, tensor in converted(
                    convert, lambda key: torch.empty(stored[key].shape, device="meta")
                ).items()
            }
        except (RuntimeError, ValueError, LookupError) as error:
            raise WeightsError(
                f"transformers cannot convert the tensors of {source.repository.name}: {error}"
            ) from None
        first = {weight: name for name, weight in self.skeleton.named_parameters()}
        for name, weight in self.skeleton.named_parameters(remove_duplicate=False):
            if name != first[weight] and name in found:  # the tied output layer, which some files hold
                own = found.pop(name)
                if not torch.equal(found.setdefault(first[weight], own).load()[:64], own.load()[:64]):
                    raise WeightsError(f"the config ties {name} to the embeddings, and the stored tensors differ")
        return found

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        turned = {name: each.T if name in self._transposed else each for name, each in tensors.items()}
        reverted = revert_weight_conversion(self.skeleton, turned)
        return {name: each.contiguous() for name, each in reverted.items()}
