"""transformers."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from recipes.backend.patches import Changes, Patch


def from_config(cls: Any, config: Any, dtype: torch.dtype) -> Any:
    """A model's constructor takes no type, and only the auto classes have this as a public method."""
    return cls._from_config(config, dtype=dtype)


def is_fused(model: Any) -> bool:
    """Whether it attends with torch's fused kernel, and could with another. Both are private attributes."""
    return model.config._attn_implementation == "sdpa" and model._supports_attention_backend


def known_packing(is_packed: bool) -> Patch:
    """Each pass waits for the device, to learn from the positions whether its samples are packed."""

    def changes() -> Changes:
        yield (
            masking_utils,
            "find_packed_sequence_indices",
            lambda places: (places == 0).cumsum(-1) if is_packed else None,
        )

    return Patch(changes)


Convert = Callable[[Callable[[str], Tensor]], dict[str, Tensor]]


def conversions(model: Any, stored: Iterable[str]) -> list[Convert]:
    """The library converts stored tensors, such as separate experts, only while it loads the whole model.

    Each of these makes one of the model's tensors, or a few, given a function that reads a stored one.
    """
    rules, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    sources: dict[str, dict[str, str | None]] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, wanted)
        if name in wanted:
            sources.setdefault(name, {})[key] = pattern

    def conversion(name: str, patterns: Mapping[str, str | None]) -> Convert:
        def convert(read: Callable[[str], Tensor]) -> dict[str, Tensor]:
            key, pattern = next(iter(patterns.items()))
            if pattern is None:
                return {name: read(key)}
            converter = deepcopy(next(each for each in converters if pattern in each.source_patterns))
            for key, pattern in patterns.items():
                converter.add_tensor(name, key, pattern, read(key))
            made = converter.convert(name, model=model, config=model.config)
            return {target: each[0] if isinstance(each, list) else each for target, each in made.items()}

        return convert

    return [conversion(*each) for each in sources.items()]
