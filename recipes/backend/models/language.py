"""What language and vision-language models share: their configs, their data and their first weights."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from math import isqrt
from typing import Any
from unittest import mock

import numpy
import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.utils import get_batch_on_this_cp_rank
from nemo.collections.vlm.vision.base import MultimodalProjectorConfig
from PIL import Image
from torch import Tensor, nn

from recipes.backend.data.module import Sample, Samples, collate
from recipes.backend.data.prefetch import to_device
from recipes.backend.data.sources import text_samples
from recipes.backend.data.text import BLANK, Picture, Sequences, SyntheticText
from recipes.backend.data.tokenizers import LoadedVocabulary
from recipes.backend.device import dtype_of, sent
from recipes.backend.kernels.attention import Attention
from recipes.backend.kernels.experts import route_locally
from recipes.backend.kernels.layers import has_transformer_engine
from recipes.backend.kernels.loss import Head, fuse_loss
from recipes.backend.kernels.packed import Packed
from recipes.backend.models.base import RecipeModel, shared_config
from recipes.backend.patches.megatron import mend_transformer_engine_layers
from recipes.backend.patches.nemo import finish_vision_config
from recipes.backend.patches.torch import weight_behind
from recipes.backend.seeds import generator_for
from recipes.backend.transforms.tokens import train_tokens
from recipes.backend.weights.sharded_init import ShardedInit
from recipes.datasets.held_out import validation_plan
from recipes.datasets.mixture import mixed
from recipes.datasets.selection import Selection
from recipes.datasets.text.samples import TextSamples
from recipes.models.transformer import PATCH, Grid, LanguagePlan, Stack

# Only the decoder computes in FP8, and is split into stages, chunks of the sequence and experts.
TENSOR_PARALLEL_ONLY = {
    "fp8": None,
    "pipeline_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": None,
    "sequence_parallel": False,
}
EXACT_GELU = {"bias_activation_fusion": False}  # Megatron's fused one is the tanh approximation
LEFT_TO_THE_COMPILER = {"bias_activation_fusion": False, "bias_dropout_fusion": False}
RESIDUAL_LAYERS = ("linear_proj.weight", "linear_fc2.weight")


def _stack_config(stack: Stack) -> dict[str, Any]:
    return {
        "num_layers": stack.layers,
        "hidden_size": stack.hidden,
        "ffn_hidden_size": stack.ffn,
        "num_attention_heads": stack.heads,
        "num_query_groups": stack.kv_groups,
        "kv_channels": stack.head_size,
    }


def decoder_config(plan: LanguagePlan) -> dict[str, Any]:
    model = plan.architecture
    return {
        **shared_config(plan),
        **_stack_config(model.text),
        "vocab_size": model.vocabulary,
        "share_embeddings_and_output_weights": model.tied,
        "layernorm_epsilon": model.norm_eps,
        "gated_linear_unit": model.text.gated,
        "add_bias_linear": model.text.bias,
        "add_qkv_bias": model.text.qkv_bias,
        "normalization": "LayerNorm" if model.text.layer_norm else "RMSNorm",
        "seq_length": plan.data.seq_length,
        # With images, the embeddings are split only after the image's have been put among them.
        "scatter_embedding_sequence_parallel": model.vision is None,
        **(LEFT_TO_THE_COMPILER if plan.kernels.compile else {}),
        **({} if model.text.gated else {"bias_activation_fusion": False}),  # Megatron fuses SiLU only with its gate
    }


def vision_config(plan: LanguagePlan, stack: Stack, cls: type[TransformerConfig], **options: Any) -> TransformerConfig:
    config = cls(
        **shared_config(plan) | TENSOR_PARALLEL_ONLY | EXACT_GELU | _stack_config(stack),
        **options,
    )
    finish_vision_config(config)
    return config


def projector_config(plan: LanguagePlan, kind: str, inputs: int, **options: Any) -> MultimodalProjectorConfig:
    settings = shared_config(plan) | TENSOR_PARALLEL_ONLY | EXACT_GELU | options
    hidden = plan.architecture.text.hidden
    return MultimodalProjectorConfig(projector_type=kind, input_size=inputs, hidden_size=hidden, **settings)


def stage_of(vp_stage: int | None) -> dict[str, Any]:
    """The arguments that tell NeMo's vision-language networks which part of the model they are."""
    vp_stage = vp_stage or 0
    first = parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage)
    last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage)
    return {"pre_process": first, "add_encoder": first, "post_process": last, "vp_stage": vp_stage}


class LanguageModel(RecipeModel):
    """A model of text alone. One with a vision tower overrides `network`, `pixels` and `image_inputs`."""

    plan: LanguagePlan
    table_types = (LanguageModelEmbedding, Head)
    past: dict[Any, Any] | None = None

    def network(self, vp_stage: int | None) -> nn.Module:
        return self.config.configure_model(tokenizer=None, vp_stage=vp_stage)

    def pixels(self, frames: list[Image.Image], grid: Grid) -> Sample:
        """The fields that an image or a clip adds to a sample, `images` among them. Each is a list, for joining."""
        raise NotImplementedError

    def image_inputs(self, batch: Sample) -> dict[str, Any]:
        """The arguments of a `WithImages` network, but for those of any decoder."""
        return {"images": batch["images"].to(dtype_of(self.plan))}

    def picture(self, image: Image.Image) -> Picture:
        grid = self.plan.architecture.image_grid(self.plan.data, image.height, image.width)
        return Picture(self.vocabulary.image(grid), self.pixels([image], grid))

    @cached_property
    def blank_image(self) -> Sample:
        return collate([self.picture(Image.new("RGB", BLANK)).fields])

    def forward_step(self, batch: Sample) -> Any:
        packed = self._packed(batch) if self.plan.data.pack else None
        if self.plan.data.pack is not None:
            self._mark_trained(batch.get("trained"))
        if self.plan.architecture.vision is None:
            batch.update(get_batch_on_this_cp_rank({name: batch[name] for name in ("tokens", "labels", "loss_mask")}))
            return self(batch["tokens"], position_ids=None, attention_mask=packed, labels=batch["labels"])
        # Without images, the tower sees a blank one, which no token takes. FSDP's collectives need it on all ranks.
        inputs = self.image_inputs(batch if "images" in batch else batch | to_device(self.blank_image))
        targets = {"labels": batch["labels"], "loss_mask": batch["loss_mask"] * (batch["tokens"] >= 0)}
        batch.update(get_batch_on_this_cp_rank(targets))
        return self(tokens=batch["tokens"], labels=batch["labels"], packed=packed, **inputs)

    def _mark_trained(self, trained: numpy.ndarray | None) -> None:
        """Tell the loss which tokens count. Under CP, rank r has the r-th chunk from each end.

        Megatron's split takes only tensors, and a step reads no tensor's values.
        """
        if trained is not None and (cp := self.plan.parallelism.cp) > 1:
            chunks, rank = numpy.hsplit(trained, 2 * cp), parallel_state.get_context_parallel_rank()
            trained = numpy.hstack([chunks[rank], chunks[-1 - rank]])
        for head in self.heads:
            head.trained = trained

    def _packed(self, batch: Sample) -> Packed:
        """Give each sample its own positions. The padding counts as one more."""
        total = batch["tokens"].shape[1]
        rows = [[torch.arange(count) for count in (*lengths, total - sum(lengths))] for lengths in batch["lengths"]]
        positions = torch.stack([torch.cat(row) for row in rows])
        self.positions = sent(positions)
        return Packed(positions)

    def _rotary_angles(self, rotary: nn.Module, inputs: Any, angles: Tensor) -> Tensor:
        """The angles of `self.positions`, in place of those of one long sample."""
        own = get_batch_on_this_cp_rank({"positions": self.positions})["positions"]
        return own.T[:, :, None, None] * _turns(rotary)

    @contextmanager
    def caching_keys(self) -> Iterator[None]:
        """In here, a pass goes on from the tokens of the passes before it, if `past` has anything.

        A layout that splits the sequence or the layers, or Transformer Engine, leaves `past` None.
        """
        layout, decoder = self.plan.parallelism, self.towers[-1].root
        if layout.pp * layout.cp > 1 or layout.sequence_parallel or has_transformer_engine():
            yield
            return
        past: dict[Any, Any] = {}

        def next_angles(rotary: nn.Module, inputs: Any, angles: Tensor) -> Tensor:
            past[rotary] = past[rotary][-1:] + _turns(rotary) if rotary in past else angles
            return past[rotary]

        with ExitStack() as undo:
            undo.enter_context(decoder.rotary_pos_emb.register_forward_hook(next_angles))
            for holder in (self, *(layer.self_attention.core_attention for layer in decoder.decoder.layers)):
                undo.enter_context(mock.patch.object(holder, "past", past))
            yield

    def tune(self, network: nn.Module) -> None:
        loss, decoder = self.own_loss, getattr(network, "language_model", network)
        own_loss = (lambda logits, labels: loss(logits, labels, self.batch)) if loss else None
        fuse_loss(decoder, self.plan.kernels.compile, own_loss, dynamic=self.plan.data.pack is not None)
        self.heads = [decoder.output_layer] if decoder.post_process else []  # in a list, or it would be a child twice
        if ids := self.plan.tuning.token_ids:
            train_tokens(decoder, ids)
        route_locally(network)
        if self.plan.data.pack:
            decoder.config.apply_rope_fusion = False  # that kernel takes the same angles for every row
            if decoder.position_embedding_type == "rope":
                decoder.rotary_pos_emb.register_forward_hook(self._rotary_angles)
        if self.plan.data.pack is not None or (self.plan.data.path and self.plan.architecture.vision):
            # cuDNN compiles its attention for each new shape, and chats and their images have too many.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if self.plan.data.pack is not None:
            for layer in decoder.decoder.layers:
                if not isinstance(layer.self_attention.core_attention, Attention):  # Transformer Engine's is cuDNN's
                    layer.self_attention.core_attention = Attention(decoder.config, AttnMaskType.causal)

    def varies_in_size(self, tower: str) -> bool:
        data = self.plan.data
        return data.varies_in_size if tower == "language" else bool(data.path)  # any number of images

    def tower_roots(self, network: nn.Module) -> Mapping[str, nn.Module | None]:
        if self.plan.architecture.vision is None:
            return {"language": network}
        return {
            "vision": network.vision_model,
            "projector": network.vision_projection,
            "language": network.language_model,
        }

    def initialize(self, network: nn.Module, sharded_init: ShardedInit) -> None:
        """Draw each matrix whole, from a seed of its name, and keep this rank's part. Norms and biases are constant."""
        mend_transformer_engine_layers(network)
        for tower, root in self.tower_roots(network).items():
            by_parameter: dict[nn.Parameter | None, list[ShardedTensor]] = {}
            for shard in _shards(root) if root is not None else ():
                if self._is_drawn(tower, shard):
                    by_parameter.setdefault(weight_behind(shard.data), []).append(shard)
            for parameter, shards in by_parameter.items():
                for shard in shards:
                    self._draw(tower, shard)
                sharded_init.keep(parameter)

    def _is_drawn(self, tower: str, shard: ShardedTensor) -> bool:
        if len(shard.global_shape) - shard.prepend_axis_num < 2:
            return False
        # LoRA's second matrix starts at zero, and a loaded model lacks only the first.
        is_loaded = self.is_loaded and not (tower == "projector" and self.plan.saving.init_vision)
        return ".linear_in." in shard.key if is_loaded else ".linear_out." not in shard.key

    def _draw(self, tower: str, shard: ShardedTensor) -> None:
        model, shape = self.plan.architecture, shard.global_shape[shard.prepend_axis_num :]
        layers_deep = (model.vision if model.vision and tower != "language" else model.text).layers
        which, offsets = shard.global_offset[: -len(shape)], shard.global_offset[-len(shape) :]
        generator = generator_for(self.plan.training.seed, tower, shard.key, which, device=shard.data.device)
        std = model.init_std / ((2 * layers_deep) ** 0.5 if shard.key.endswith(RESIDUAL_LAYERS) else 1)
        whole = torch.randn(shape, generator=generator, device=shard.data.device).mul_(std)
        part = tuple(slice(start, start + size) for start, size in zip(offsets, shard.data.shape, strict=True))
        shard.data.detach().copy_(whole[part])

    @property
    def sequence_length(self) -> int:
        return self.plan.data.seq_length

    @cached_property
    def vocabulary(self) -> LoadedVocabulary:
        return LoadedVocabulary(self.plan)

    def samples(self, held_out: bool = False) -> Samples:
        plan = validation_plan(self.plan) if held_out else self.plan
        model, data = plan.architecture, plan.data
        if data.path is None:
            picture = self.picture if model.vision else None
            side = isqrt(model.most_image_tokens(data)) * 2 * PATCH if model.vision else 0
            # With images, the words are bytes, which no special token is mistaken for.
            words = 256 if model.vision else len(self.vocabulary.tokenizer) if data.hf_tokenizer else model.vocabulary
            return SyntheticText(words, data.seq_length, self.plan.training.seed, picture, side)
        return mixed(plan, lambda one: text_samples(one, held_out, lambda: self.vocabulary, self.sequences))

    def sequences(self, reader: TextSamples, documents: Selection) -> Samples:
        return Sequences(reader, documents, self.pixels)


def _shards(module: nn.Module) -> Iterator[ShardedTensor]:
    """The module's parameters as Megatron's shards, each of which knows its place in the whole tensor."""
    state = module.sharded_state_dict()
    apply_factories(state)
    return (shard for shard in nested_values(state) if isinstance(shard, ShardedTensor))


def _turns(rotary: nn.Module) -> Tensor:
    """The angle by which each channel turns from one position to the next."""
    half = rotary.inv_freq
    return half.repeat_interleave(2) if rotary.rotary_interleaved else torch.cat([half, half])
