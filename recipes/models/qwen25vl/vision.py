"""Qwen2.5-VL's vision tower, with its windows and positions worked out on the host.

NeMo's pass reads the sizes of the images back from the device, in every block.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy
import torch
from megatron.core.transformer.enums import AttnMaskType
from nemo.collections.vlm.qwen2vl.model.vision import Qwen25VisionModel
from torch import Tensor, nn

from recipes.backend.device import sent
from recipes.backend.kernels.attention import Attention, Segments
from recipes.models.qwen25vl import MERGED, WINDOW

Grids = tuple[tuple[int, ...], ...]  # for each image, its frames, rows and columns of patches
ROTARY_BASE = 10_000


class Layout(NamedTuple):
    windows: Segments
    images: Segments
    angles: Tensor  # of the rotary embedding, as [patch, 1, 1, channel]


@lru_cache(maxsize=16)
def layout_of(grids: Grids, head_size: int) -> Layout:
    """Patches come token by token, in rows, and each token's patches in rows too."""
    places = []
    for image, (_, height, width) in enumerate(grids):
        row, column, down, across = numpy.indices((height // MERGED, width // MERGED, MERGED, MERGED)).reshape(4, -1)
        places.append([numpy.full_like(row, image), row * MERGED + down, column * MERGED + across])
    images, rows, columns = numpy.concatenate(places, axis=1)
    window = numpy.stack([images, rows // (WINDOW * MERGED), columns // (WINDOW * MERGED)])
    windows = numpy.ravel_multi_index(tuple(window), tuple(window.max(axis=1) + 1))
    speeds = ROTARY_BASE ** -numpy.linspace(0, 1, head_size // 4, endpoint=False)
    angles = numpy.hstack([numpy.outer(rows, speeds), numpy.outer(columns, speeds)] * 2).astype(numpy.float32)
    return Layout(Segments.of(windows), Segments.of(images), sent(torch.from_numpy(angles[:, None, None])))


class Vision(Qwen25VisionModel):
    @classmethod
    def adopt(cls, tower: Qwen25VisionModel) -> None:
        """Make NeMo's tower one of these. Its weights stay as they are."""
        tower.__class__ = cls
        tower.conv1.forward = partial(_project, tower.conv1)
        for layer in tower.decoder.layers:
            layer.self_attention.core_attention = Attention(tower.config, AttnMaskType.no_mask)

    def forward(self, patches: Tensor, grids: Grids) -> Tensor:
        layout, hidden = layout_of(grids, self.config.kv_channels), self.conv1(patches.unsqueeze(1))
        for index, layer in enumerate(self.decoder.layers):
            segments = layout.images if index in self.config.fullatt_block_indexes else layout.windows
            hidden, _ = layer(hidden_states=hidden, attention_mask=segments, rotary_pos_emb=layout.angles)
        return self.decoder.final_layernorm(hidden).view(-1, self.merge_hidden_size)


def _project(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """The kernel is as large as a patch, so the convolution is one matrix product."""
    return nn.functional.linear(patches, convolution.weight.flatten(1))
