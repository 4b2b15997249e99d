"""Building one of transformers' models from its config. Code that comes with a model is never run."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
)
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from recipes.backend.patches.transformers import from_config
from recipes.stored.weights import WeightsError


def read_config(stored: Mapping[str, Any]) -> Any:
    if not isinstance(kind := stored.get("model_type"), str) or kind not in CONFIG_MAPPING:
        own_code = ", and the code that comes with a model is never run" if stored.get("auto_map") else ""
        raise WeightsError(f"this release of transformers has no model_type {str(kind)[:80]}{own_code}")
    with TemporaryDirectory() as folder:  # only a file is read as the library reads a published one
        Path(folder, "config.json").write_text(json.dumps(stored))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def model_class(config: Any) -> Any:
    """A model that also takes images keeps the class that has its vision tower, so that an export has it too."""
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    for classes in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in classes and not (is_encoder or config.is_encoder_decoder):
            return classes[type(config)]
    raise WeightsError(f"{config.model_type} is not a causal language model")


def make(stored: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """With random weights. GPT-2's transposed layers become linear ones, which are marked `was_transposed`."""
    config = read_config(stored)
    model = from_config(model_class(config), config, dtype)
    model.tie_weights()
    for layer in model.modules():
        if type(layer) is Conv1D:
            layer.__class__, layer.was_transposed = nn.Linear, True
            layer.in_features, layer.out_features = layer.weight.shape
            layer.weight.data = layer.weight.data.view(layer.out_features, layer.in_features)
    return model.train()


def make_empty(stored: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Its buffers, such as the rotary frequencies, have their values. Its weights are yet to be written."""
    with no_init_weights():
        return make(stored, dtype)


def set_tensor(model: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    """Replaces the weight or buffer that has this dotted name."""
    owner, _, own = name.rpartition(".")
    setattr(model.get_submodule(owner), own, tensor)
