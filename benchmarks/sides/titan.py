"""torchtitan's own trainer on random tokens, as one rank on the emulated GPU: `titan.py FLAG ...`, with its flags.

It leaves the work of a step with two micro batches in step.log, that of a step with one in half.log, and measured.json.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor, nn
from torchtitan.config import ConfigManager
from torchtitan.distributed import expert_parallel
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.protocols import train_spec
from torchtitan.train import Trainer

from launchers.emulator.inside.work import logged

TEXT_TOKENS = 256  # of FLUX schnell


def with_compiled_blocks(parallelize: Callable) -> Callable:
    """torchtitan 0.2.2 does not compile FLUX. It also leaves FLUX's attention causal by mistake."""
    ScaledDotProductAttentionWrapper.forward.__kwdefaults__["is_causal"] = False

    def compile_first(model: nn.Module, *rest: object) -> nn.Module:
        for block in (*model.double_blocks, *model.single_blocks):
            block.compile()
        return parallelize(model, *rest)

    return compile_first


def load_experts_evenly() -> None:
    """The host reads each expert's count of tokens from a compiled kernel and other ranks, which have no values."""
    usual = expert_parallel.ExpertParallel._token_dispatch

    def dispatch(self: object, module: nn.Module, inputs: tuple, mesh: object) -> tuple:
        tokens, counts = inputs
        return usual(self, module, (tokens, torch.full_like(counts, len(tokens) // len(counts))), mesh)

    expert_parallel.ExpertParallel._token_dispatch = dispatch
    expert_parallel.all_to_all_single = lambda counts, *args, **kwargs: counts


class Denoising(Trainer):
    """torchtitan's step for FLUX, on latents and embeddings that need no encoders. A label stands for a patch."""

    def forward_backward_step(self, labels: Tensor, **unused: object) -> Tensor:
        def drawn(*shape: int) -> Tensor:
            return torch.randn(len(labels), *shape, device=self.device, dtype=torch.bfloat16)

        patches = labels.shape[1]
        inputs = drawn(patches, 64), drawn(patches, 3), drawn(TEXT_TOKENS, 4096), drawn(TEXT_TOKENS, 3)
        loss = nn.functional.mse_loss(
            self.model_parts[0](*inputs, drawn(), drawn(768)).float(), drawn(patches, 64).float()
        )
        loss.backward()
        return loss


if __name__ == "__main__":
    config = ConfigManager().parse_args([*sys.argv[1:], "--compile.enable", "--metrics.log_freq=1000"])
    spec = replace(train_spec.get_train_spec(config.model.name), build_tokenizer_fn=None, build_dataloader_fn=None)
    is_flux = config.model.name == "flux"
    spec = replace(spec, parallelize_fn=with_compiled_blocks(spec.parallelize_fn)) if is_flux else spec
    train_spec.register_train_spec("synthetic", replace(spec, state_dict_adapter=None))
    config.model.name = "synthetic"
    load_experts_evenly()
    trainer = (Denoising if is_flux else Trainer)(config)
    tokens = torch.randint(1000, (config.training.local_batch_size, config.training.seq_len))
    batches = (({"input": each}, each) for each in repeat(tokens))
    for trainer.step, trainer.gradient_accumulation_steps, log in ((2, 1, "first"), (3, 2, "step"), (4, 1, "half")):
        with logged(Path(f"{log}.log")):
            trainer.train_step(batches)
            torch.cuda.synchronize()
        if log == "first":
            torch.cuda.reset_peak_memory_stats()
    peaks = {"peak": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    Path("measured.json").write_text(json.dumps(peaks))
    os._exit(0)
