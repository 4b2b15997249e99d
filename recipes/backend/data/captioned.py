"""A denoiser's samples as tensors, and synthetic ones in their place."""

import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import pil_to_tensor

from recipes.backend.data.module import SYNTHETIC_SAMPLES, Sample
from recipes.backend.data.usable import usable
from recipes.backend.seeds import generator_for
from recipes.backend.strategy import dtype_of
from recipes.datasets.features import SIZE, packed_shape
from recipes.datasets.images import open_rgb
from recipes.datasets.media import Media, Raw
from recipes.datasets.records import Tensor
from recipes.datasets.videos import first_frames
from recipes.models.denoiser import DenoiserPlan

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class CaptionedSamples:
    """Stored features; or else `caption` and 8-bit `pixels`, scaled to cover the size and cropped about the centre."""

    def __init__(self, plan: DenoiserPlan) -> None:
        media = Media(plan)
        self.data, self.shapes, self.text_dtype = plan.data, media.shapes, dtype_of(plan)
        self.items = usable(media, plan.data)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Sample:
        item = self.items[index]
        return (self._raw(item) if isinstance(item, Raw) else self._stored(item)) | {"is_raw": isinstance(item, Raw)}

    def _raw(self, item: Raw) -> Sample:
        count = self.data.frame_count
        frames = first_frames(item.file, count) if count > 1 else [open_rgb(item.file)]
        pixels = torch.stack([self._fit(frame) for frame in frames], dim=1).squeeze(1)
        return {"pixels": pixels, "caption": item.caption, SIZE: torch.tensor(frames[0].size[::-1]).float()}

    def _fit(self, image: Image.Image) -> torch.Tensor:
        return pil_to_tensor(ImageOps.fit(image, (self.data.width, self.data.height)))

    def _stored(self, item: dict[str, Tensor]) -> Sample:
        sample = {SIZE: torch.tensor([self.data.height, self.data.width]).float()}
        for name, stored in item.items():
            values = torch.frombuffer(bytearray(stored.data), dtype=DTYPES[stored.dtype])
            shape = self.shapes.get(name, (2,))
            if stored.shape[-2:] == packed_shape(shape) and stored.shape[-3:] != shape:
                patches = values.view(shape[1] // 2, shape[2] // 2, -1).permute(2, 0, 1)
                values = torch.pixel_shuffle(patches, 2)
            # In the types that the encoders give.
            sample[name] = values.reshape(shape).to(torch.float32 if name in ("latents", SIZE) else self.text_dtype)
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
