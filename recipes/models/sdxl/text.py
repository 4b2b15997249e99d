"""SDXL's two text encoders, and LoRA for them.

Only the adapters are a part of the trained network. The encoders stay outside it, as when they are not trained, so
they are in no checkpoint. Hooks add each adapter's output to its layer's.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from recipes.backend.data.encoders import Pipeline, tokenize
from recipes.spec.features.tuning import Tuning

CLASSES = {"text_encoder": CLIPTextModel, "text_encoder_2": CLIPTextModelWithProjection}
LAYERS = {"attention": ("self_attn", ("q_proj", "k_proj", "v_proj", "out_proj")), "mlp": ("mlp", ("fc1", "fc2"))}


def load_clips(pipeline: Pipeline, sizes: tuple[int, ...]) -> dict[str, Any]:
    return {name: pipeline.clip(name, cls, size) for (name, cls), size in zip(CLASSES.items(), sizes, strict=True)}


def tokenizing(pipeline: Pipeline, length: int) -> Callable[[list[str]], Tensor]:
    """A function from captions to their [caption, encoder, token] ids."""
    tokenizers = [pipeline.tokenizer(name) for name in ("tokenizer", "tokenizer_2")]
    return lambda captions: torch.stack([tokenize(each, captions, length)["input_ids"] for each in tokenizers], dim=1)


def embedded(clips: dict[str, Any], ids: Tensor) -> tuple[Tensor, Tensor]:
    """The embeddings of each token, and those of the whole caption."""
    outputs = [clip(own, output_hidden_states=True) for clip, own in zip(clips.values(), ids.unbind(1), strict=True)]
    return torch.cat([each.hidden_states[-2] for each in outputs], dim=-1), outputs[1].text_embeds


def blocks_of(clip: Any) -> nn.ModuleList:
    return getattr(clip, "text_model", clip).encoder.layers


class _Adapter(nn.Module):
    def __init__(self, layer: nn.Module, tuning: Tuning) -> None:
        super().__init__()
        self.lora_a = nn.Linear(layer.in_features, tuning.lora_rank, bias=False)
        self.lora_b = nn.Linear(tuning.lora_rank, layer.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)
        self.dropout, self.scale = nn.Dropout(tuning.lora_dropout), tuning.lora_alpha / tuning.lora_rank

    def forward(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + self.lora_b(self.lora_a(self.dropout(inputs[0])) * self.scale)


class AdaptedClips(nn.Module):
    def __init__(self, clips: dict[str, Any], tuning: Tuning) -> None:
        super().__init__()
        self.clips, self.adapters = clips, dict[nn.Module, nn.Module]()
        targets = [each for target, each in LAYERS.items() if target in (tuning.lora_targets or LAYERS)]
        for (name, clip), end in zip(clips.items(), (-1, None), strict=True):  # the first one's last block is not used
            self.add_module(name, own := nn.ModuleList())
            for block in blocks_of(clip)[:end]:
                own.append(parts := nn.ModuleDict())
                for part, names in targets:
                    layers = {each: block.get_submodule(f"{part}.{each}") for each in names}
                    self.adapters |= {layer: _Adapter(layer, tuning) for layer in layers.values()}
                    parts[part] = nn.ModuleDict({each: self.adapters[layer] for each, layer in layers.items()})

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        with ExitStack() as hooks:
            for layer, adapter in self.adapters.items():
                hooks.enter_context(layer.register_forward_hook(adapter))
            return embedded(self.clips, ids)
