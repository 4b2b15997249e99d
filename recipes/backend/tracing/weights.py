"""A trace needs only the shapes of weights. So it downloads, reads and writes none."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from recipes.backend.callbacks import start
from recipes.backend.data.encoded import EncodedSamples
from recipes.backend.data.encoders import Pipeline
from recipes.backend.hf.base import published_model
from recipes.backend.hf.importing import PublishedShards
from recipes.backend.objectives.dpo import Dpo
from recipes.backend.patches import Changes, Patch
from recipes.backend.weights.shards import Shard
from recipes.backend.weights.writer import CheckpointWriter
from recipes.spec.plan import Plan
from recipes.stored.hub import CONFIG, NotCachedError, Repository, json_object
from recipes.stored.published import source_of

# Where the published encoders differ from the small ones of data/encoders.py.
_T5_XXL = {"d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "is_gated_act": True}
_CLIP = {"vocab_size": 49408}
_QWEN3_4B: dict[str, Any] = {
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_QWEN3_4B |= {"intermediate_size": 9728, "vocab_size": 151936, "tie_word_embeddings": True, "layer_types": None}
_QWEN25_7B: dict[str, Any] = {
    "hidden_size": 3584,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
_QWEN25_7B |= {"intermediate_size": 18944, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
PUBLISHED_SIZES: dict[str, dict[str, Any]] = {
    "AutoencoderKL": {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "norm_num_groups": 32},
    "AutoencoderKLWan": {"base_dim": 96, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2},
    "AutoencoderKLFlux2": {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "norm_num_groups": 32},
    "AutoencoderKLQwenImage": {"base_dim": 96, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2},
    "Qwen3ForCausalLM": _QWEN3_4B,
    "Qwen3Model": _QWEN3_4B,
    "Mistral3ForConditionalGeneration": {
        "text_config": None,
        "vision_config": None,
        "tie_word_embeddings": False,
    },  # its defaults
    "Qwen2_5_VLForConditionalGeneration": {"text_config": _QWEN25_7B, "vision_config": {"hidden_size": 1280}},
    "CLIPTextModel": _CLIP | {"num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072},
    "CLIPTextModelWithProjection": _CLIP
    | {"num_hidden_layers": 32, "num_attention_heads": 20, "intermediate_size": 5120},
    "T5EncoderModel": _T5_XXL | {"vocab_size": 32128, "feed_forward_proj": "gated-gelu"},
    "UMT5EncoderModel": _T5_XXL | {"vocab_size": 256384},
}


@Patch
def without_weights() -> Changes:
    """A save goes as far as its copy on the host."""
    yield Repository, "_may_ask", False
    yield start, "PublishedShards", _Unread
    yield Pipeline, "published", _empty_encoder
    yield Pipeline, "has_tokenizers", False  # captions are padded to one length anyway
    yield CheckpointWriter, "start", lambda *args, **details: None
    yield Dpo, "indices", lambda self, samples: range(1)
    yield Dpo, "stored", lambda self, key: [0.0, 0.0]
    # Under --encode-once, one sample of each shape stands for all.
    yield EncodedSamples, "share", lambda self: range(len(self))
    yield EncodedSamples, "file", lambda self, index: self.folder / str(self.buckets[index] if self.buckets else 0)


class _Unread:
    """Stands for --init-from. Where its files are at hand, their names and shapes are checked."""

    def __init__(self, plan: Plan, fingerprint: str | None = None) -> None:
        source, config = source_of(plan), None
        assert source
        with suppress(NotCachedError):
            config = source.config
            if not source.is_single_file:  # which would be converted whole
                PublishedShards(plan, fingerprint)
        self.model = published_model(plan, config)
        self.source = SimpleNamespace(config=config, fingerprint=lambda: "unread")

    def fill(self, shards: Iterable[Shard]) -> None:
        pass

    def spare(self, only_buffers: bool) -> dict[str, torch.Tensor]:
        return {}


def _empty_encoder(pipeline: Pipeline, subfolder: str, cls: Any, small: Callable[[], Any], dtype: Any) -> nn.Module:
    """An encoder with the config that is at hand, or else with the sizes of the preset's."""
    with torch.device("meta"):
        usual = small().config
        is_diffusers = isinstance(usual, dict)
        config = {**(usual if is_diffusers else usual.to_dict()), **PUBLISHED_SIZES[cls.__name__]}
        config |= {"base_dim": 160, "decoder_base_dim": 256} if config.get("is_residual") else {}  # Wan 2.2's VAE
        config.pop("_use_default_values", None)
        if file := Repository(str(pipeline.source)).file(subfolder, CONFIG):
            config = json_object(file)
        model = cls.from_config(config) if is_diffusers else cls(cls.config_class.from_dict(config))
    return nn.Module.to(model, dtype).to_empty(device="cpu")
