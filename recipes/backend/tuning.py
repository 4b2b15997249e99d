"""Frozen towers and LoRA. Megatron gives gradients and optimizer state only to what still requires a gradient."""

from functools import partial

from megatron.core import parallel_state
from nemo.collections.llm.peft.lora import LinearAdapter, LoRALinear
from nemo.collections.llm.peft.utils import ParallelLinearAdapter
from torch import Tensor, nn

from recipes.backend.towers import Tower
from recipes.spec.parts import Tuning

# The linear layers of each target, by the end of their names in Megatron and in diffusers.
TARGETS = {
    "attention": ("linear_qkv", "linear_q", "linear_kv", "linear_proj", "to_q", "to_k", "to_v", "to_out.0"),
    "mlp": ("mlp.linear_fc1", "mlp.linear_fc2", "net.0.proj", "net.2"),
    "modulation": ("adaLN_modulation.1",),
}
ROW_LAYERS = ("linear_proj", "linear_fc2")


class ParallelAdapter(ParallelLinearAdapter):
    """Scales the few values between the two matrices. NeMo scales the output, which is one more pass each way."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.disable_sequence_parallel_comm:
            return super().forward(x)
        between, _ = self.linear_in(self.dropout(x) if self.dropout else x)
        return self.linear_out(between * (self.alpha / self.dim))[0]


def prepare(tower: Tower, tuning: Tuning) -> None:
    if tower.name in tuning.freeze:
        tower.root.requires_grad_(False)
    elif tuning.finetune == "lora" and tower.blocks:
        tower.root.requires_grad_(False)
        endings = tuple(ending for target in tuning.lora_targets or TARGETS for ending in TARGETS[target])
        for block in tower.blocks:
            for name, layer in list(block.named_modules()):
                if name.endswith(endings):
                    adapt = (
                        _with_plain_adapter if isinstance(layer, nn.Linear) else partial(_with_parallel_adapter, name)
                    )
                    block.set_submodule(name, adapt(layer, tuning))


def _with_plain_adapter(layer: nn.Module, tuning: Tuning) -> nn.Module:
    adapted = LinearAdapter(
        layer, tuning.lora_rank, tuning.lora_alpha, tuning.lora_dropout, "pre", lora_A_init_method="kaiming"
    )
    adapted.weight = layer.weight  # in place of its copy
    return adapted


def _with_parallel_adapter(name: str, layer: nn.Module, tuning: Tuning) -> nn.Module:
    is_row, ranks = name.endswith(ROW_LAYERS), parallel_state.get_tensor_model_parallel_world_size()
    outputs, inputs = layer.weight.shape
    if hasattr(layer, "layer_norm_weight"):
        layer.return_layernorm_output = True  # the adapter's input is inside the fused layer
    adapter = ParallelAdapter(
        inputs * ranks if is_row else inputs,
        outputs if is_row else outputs * ranks,
        tuning.lora_rank,
        base_linear_name=name,
        activation="identity",
        input_is_parallel=is_row,
        base_linear_is_parallel=not name.endswith(TARGETS["modulation"]),
        model_parallel_config=layer.config,
        alpha=tuning.lora_alpha,
        dropout=tuning.lora_dropout,
        dropout_position="pre",  # as in peft
        disable_sequence_parallel_comm=not layer.config.sequence_parallel,
    )
    return LoRALinear(layer, adapter)
