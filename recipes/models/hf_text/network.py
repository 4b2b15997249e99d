"""One of transformers' models under MegatronStrategy."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from recipes.backend.data.module import Sample
from recipes.backend.device import dtype_of
from recipes.backend.kernels.loss import ChunkedLoss, Passes
from recipes.backend.models.diffusers import DiffusersNetwork, placeholder_config
from recipes.backend.models.language import LanguageModel
from recipes.backend.patches.torch import allow_side_effects
from recipes.backend.patches.transformers import known_packing
from recipes.backend.seeds import seeded
from recipes.backend.transforms.tokens import add_output_rows, add_rows
from recipes.backend.weights.sharded_init import ShardedInit
from recipes.models.hf_text import HuggingFace, is_within
from recipes.models.hf_text.library import make, make_empty, set_tensor
from recipes.models.hf_text.packing import attend_without_a_mask
from recipes.models.hf_text.trace import stacked_modules
from recipes.models.hf_text.weights import PublishedHuggingFace
from recipes.spec.data import Text
from recipes.spec.family import preset_of
from recipes.spec.plan import Plan
from recipes.spec.seeds import seed_for


class Head(ChunkedLoss, nn.Linear):
    """Given `labels`, it keeps their `losses`, and hands the model a stand-in for the logits."""

    embeddings: list[nn.Module]  # those that it is tied to; in a list, or they would be a child twice
    scale: float
    labels: Tensor | None = None
    losses: Tensor

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.embeddings[0].weight if self.embeddings else self.weight
        if self.labels is None:
            logits = nn.functional.linear(hidden, weight, self.bias)
            return next((logits.index_add(2, rows.ids, rows(hidden)) for rows in self.token_rows), logits)
        hidden = hidden if self.scale == 1 else hidden * self.scale
        self.losses = self.losses_of(hidden.transpose(0, 1).to(weight.dtype), weight, self.labels)
        return hidden.detach()[..., :1]


class Network(DiffusersNetwork):
    def forward(self, tokens: Tensor, labels: Tensor, past: Any = None, **inputs: Any) -> Tensor:  # type: ignore[override]
        head = self.model.get_output_embeddings()
        head.labels = labels if head.scale and not head.own_loss else None
        with known_packing("position_ids" in inputs):
            output = self.model(input_ids=tokens, use_cache=past is not None, **inputs, **past or {})
        logits = output.logits
        if past is not None and output.get("past_key_values") is not None:
            past["past_key_values"] = output.past_key_values
        return (
            (head.own_loss or _cross_entropy)(logits.float(), labels)
            if head.labels is None
            else vars(head).pop("losses")
        )

    def _apply(self, change: Callable, recurse: bool = True) -> "Network":
        """Buffers keep their type, as in the library. Megatron would round the rotary frequencies to bf16."""
        buffers = dict(self.named_buffers(remove_duplicate=False))
        super()._apply(change, recurse)
        for name, buffer in buffers.items():
            set_tensor(self, name, buffer.to(self.get_buffer(name).device))
        return self


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view(labels.shape)


class HuggingFaceModel(LanguageModel):
    plan: Plan[HuggingFace, Text]  # type: ignore[assignment]
    reads_any_weight = True

    def __init__(self, plan: Plan[HuggingFace, Text]) -> None:
        super().__init__(plan)
        self.config, published = placeholder_config(plan), PublishedHuggingFace(plan, None)
        self.stored_config = published.stored_config
        self.is_maskless = plan.architecture.packs_without_a_mask(plan.data)
        blocks = stacked_modules(published.skeleton).items()
        self.block_types = tuple(
            dict.fromkeys(type(each) for name, each in blocks if not is_within(name, plan.architecture.unused))
        )

    def network(self, vp_stage: int | None) -> nn.Module:
        facts, model = self.plan.architecture, make_empty(self.stored_config, dtype_of(self.plan))
        head = model.get_output_embeddings()
        head.__class__, head.embeddings = Head, [model.get_input_embeddings()] if facts.tied else []
        if facts.tied:
            head.weight = None
        for name, _ in list(model.named_parameters()):
            if is_within(name, facts.unused):  # an export takes it from the published weights
                set_tensor(model, name, None)
        if self.is_maskless:
            attend_without_a_mask(model)
        return Network(self.config, model)

    def takes_adapter(self, layer: str) -> bool:
        targets = self.plan.tuning.lora_targets
        return any(
            part.target in targets or not targets for part in self.plan.architecture.parts_of(f"blocks.0.{layer}")
        )

    def initialize(self, network: nn.Module, sharded_init: ShardedInit) -> None:
        """Only a tiny twin starts from random weights, so each rank can draw the whole of it."""
        if self.is_loaded or not preset_of(self.plan).is_twin:  # a trace may have neither weights nor need of them
            return
        with seeded(seed_for(self.plan.training.seed, "weights")):
            drawn = make(self.stored_config, torch.float32).state_dict()
        for name, tensor in network.model.state_dict(keep_vars=True).items():
            if name in drawn:
                tensor.detach().copy_(drawn[name])
                sharded_init.keep(tensor)

    def tune(self, network: nn.Module) -> None:
        plan, loss = self.plan, self.own_loss
        allow_side_effects()
        for name, weight in network.model.named_parameters():
            weight.requires_grad_(weight.requires_grad and not is_within(name, plan.architecture.fixed))
        table, head = network.model.get_input_embeddings(), network.model.get_output_embeddings()
        head.own_loss = (lambda logits, labels: loss(logits, labels, self.batch)) if loss else None
        head.passes = Passes.of(plan.kernels.compile, plan.data.pack is not None, plan.architecture.logit_cap)
        head.scale, head.tp_group = plan.architecture.logit_scale, parallel_state.get_tensor_model_parallel_group()
        self.heads = [head]
        if ids := plan.tuning.token_ids:
            add_rows(table, ids)
            add_output_rows(head, ids, table if head.embeddings else None)
        if plan.data.pack is not None:  # cuDNN compiles its attention for each new shape, and chats have too many
            torch.backends.cuda.enable_cudnn_sdp(False)

    def caching_keys(self) -> Any:
        """The library's own cache. With images, the positions after them differ from model to model."""
        return mock.patch.object(self, "past", None if self.plan.architecture.vision else {})

    def forward_step(self, batch: Sample) -> Any:
        plan, inputs = self.plan, {}
        if plan.data.pack and self.past is None:
            on_host = self._packed(batch).positions
            inputs = {"position_ids": self.positions} | ({"packed": on_host} if self.is_maskless else {})
        if plan.data.pack is not None:
            self._mark_trained(batch.get("trained"))
        return self(batch["tokens"], batch["labels"], self.past, **inputs)
