"""Stand-ins for the kernels that keep less on a GPU than on a CPU. They have the GPU's shapes, and compute nothing."""

from typing import Any

import torch
from megatron.core.transformer.torch_norm import L2Norm
from torch import Tensor

from recipes.backend.kernels import attention
from recipes.backend.kernels.fused_attention import attend
from recipes.backend.patches import Changes, Patch


class _FusedRmsNorm(torch.autograd.Function):
    """CUDA's kernel keeps its input, and one fp32 value for each row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, _ = ctx.saved_tensors
        return x.new_empty(x.shape), torch.empty_like(weight)


@Patch
def gpu_kernels() -> Changes:
    usual = torch.nn.functional.rms_norm

    def rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
        if torch.compiler.is_compiling() or weight is None or weight.dtype != x.dtype:
            return usual(x, shape, weight, eps)
        return _FusedRmsNorm.apply(x.contiguous(), weight)

    yield torch.nn.functional, "rms_norm", rms_norm
    yield attention, "attend_to_past", attend  # the flash kernel needs no mask, and no reversed copies
    yield L2Norm, "forward", torch.compile(L2Norm.forward)  # Megatron compiles it, but not for CPU ranks
