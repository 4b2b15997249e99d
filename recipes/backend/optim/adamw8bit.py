"""--optimizer adamw8bit: bitsandbytes' AdamW, whose moments are codes of 8 bits with a scale for each 256."""

from functools import cached_property
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from recipes.backend.kernels.quantized import bitsandbytes
from recipes.backend.optim.adamw import AdamW, Step
from recipes.backend.optim.shares import Share
from recipes.backend.weights.shards import MOMENTS

BLOCK = 256
LEAST_VALUES = 4096  # the library keeps the moments of smaller parameters in fp32


class AdamW8bit(AdamW):
    name = "adamw8bit"

    @cached_property
    def levels(self) -> dict[str, Tensor]:
        """What each code stands for, in rising order."""
        from bitsandbytes.functional import create_dynamic_map

        return {kind: create_dynamic_map(signed=kind == MOMENTS[0]).cuda() for kind in MOMENTS}

    def takes(self, share: Share) -> bool:
        return prod(share.metadata.shape) >= LEAST_VALUES

    def start(self, share: Share, step: int) -> dict[str, Tensor]:
        state, count = {}, len(share.weight)
        moments = super().start(share, step) if self.stored else {}
        for kind, levels in self.levels.items():
            empty = levels.new_zeros(count, dtype=torch.uint8), levels.new_zeros(-(-count // BLOCK))
            state[kind], state[f"{kind}_scales"] = _encoded(moments.pop(kind), levels) if moments else empty
        return state

    def moment(self, share: Share, kind: str) -> Tensor:
        codes, scales = share.state[kind].cuda(), share.state[f"{kind}_scales"].cuda()
        return bitsandbytes().dequantize_blockwise(codes, scales, self.levels[kind], BLOCK, torch.float32)

    def update(self, shares: list[Share], step: Step) -> None:
        for share in shares:
            group, state = share.settings, share.state
            bitsandbytes().optimizer_update_8bit_blockwise(
                "adam", share.gradient.float() / step.divisor, share.master, *(state[kind] for kind in MOMENTS),
                *group["betas"], 0.0, 0.0, group["eps"], step.number, group["lr"],
                *self.levels.values(), *(state[f"{kind}_scales"] for kind in MOMENTS), group["weight_decay"], 1.0,
            )  # fmt: skip


def _encoded(values: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales. Values that came from codes get those back, which the library's own function does not do.

    Its lowest level is a little above -1, so it would shrink each block whose largest value is negative.
    """
    blocks = pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    scales = torch.maximum(blocks.amax(dim=1), blocks.amin(dim=1) / levels[0].clamp(max=-0.5))
    scaled = blocks / scales.clamp(min=torch.finfo(torch.float32).tiny).unsqueeze(1)
    codes = torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return codes.flatten()[: len(values)].to(torch.uint8), scales
