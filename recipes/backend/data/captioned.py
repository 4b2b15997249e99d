"""A denoiser's samples as tensors, and synthetic ones in their place."""

import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from recipes.backend.data.module import SYNTHETIC_SAMPLES, Sample
from recipes.backend.data.usable import usable
from recipes.backend.device import dtype_of
from recipes.backend.seeds import generator_for
from recipes.datasets.features import SIZE, packed_shape
from recipes.datasets.images import cropped, open_rgb
from recipes.datasets.media import Media, Raw
from recipes.datasets.records import Tensor
from recipes.models.buckets import Size
from recipes.models.denoiser import REFERENCES, DenoiserPlan

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class CaptionedSamples:
    """Stored features; or else `caption` and 8-bit `pixels`, scaled to cover the size and cropped about the centre."""

    def __init__(self, plan: DenoiserPlan, held_out: bool = False) -> None:
        self.media, self.text_dtype = Media(plan), dtype_of(plan)
        self.items = usable(self.media, plan.data, held_out, sized=plan.data.buckets)
        self.buckets = self.items.buckets if plan.data.buckets else ()

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Sample:
        item, size = self.items[index], self.media.sizes[self.buckets[index] if self.buckets else 0]
        sample = self._raw(item, size) if isinstance(item, Raw) else self._stored(item, size)
        return sample | {"is_raw": isinstance(item, Raw), "size": size}

    def _raw(self, item: Raw, size: Size) -> Sample:
        frames, sides = self.media.frames_of(item, self.media.frames_in(size)), (size[0], size[1])
        pixels = torch.stack([pil_to_tensor(cropped(frame, sides)) for frame in frames], dim=1).squeeze(1)
        sample = {"pixels": pixels, "caption": item.caption, SIZE: torch.tensor(frames[0].size[::-1]).float()}
        if item.references:
            sample["references"] = torch.stack(
                [pil_to_tensor(cropped(open_rgb(each), sides)) for each in item.references]
            )
        if item.mask:
            height, width = self.media.model.shapes_at(self.media.data, size)["latents"][-2:]
            grey = cropped(open_rgb(item.mask).convert("L"), sides).resize((width, height), Image.Resampling.BOX)
            sample["mask"] = pil_to_tensor(grey)[0] / 255
        return sample

    def _stored(self, item: dict[str, Tensor], size: Size) -> Sample:
        sample, shapes = {SIZE: torch.tensor(size[:2]).float()}, self.media.model.shapes_at(self.media.data, size)
        for name, stored in item.items():
            values = torch.frombuffer(bytearray(stored.data), dtype=DTYPES[stored.dtype])
            shape = shapes.get(name, (2,))
            if stored.shape[-2:] == packed_shape(shape) and stored.shape[-3:] != shape:
                patches = values.view(shape[1] // 2, shape[2] // 2, -1).permute(2, 0, 1)
                values = torch.pixel_shuffle(patches, 2)
            # In the types that the encoders give.
            sample[name] = values.reshape(shape).to(
                torch.float32 if name in ("latents", REFERENCES, SIZE) else self.text_dtype
            )
        return sample


class SyntheticFeatures:
    """Gaussian noise in the shapes of the encoders' output."""

    def __init__(self, plan: DenoiserPlan) -> None:
        self.shapes, self.seed = plan.architecture.feature_shapes(plan.data), plan.training.seed

    def __len__(self) -> int:
        return SYNTHETIC_SAMPLES

    def __getitem__(self, index: int) -> Sample:
        generator = generator_for(self.seed, "synthetic", index)
        return {name: torch.randn(shape, generator=generator) for name, shape in self.shapes.items()}
