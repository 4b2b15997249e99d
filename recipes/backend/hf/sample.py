"""Samples from an export through its library's own pipeline, on one GPU or else on the CPU."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import av
from PIL.Image import Image

from recipes.backend.hf.base import Request, published_model
from recipes.files.atomic import write_bytes
from recipes.spec.features.kernels import Kernels
from recipes.spec.plan import Plan
from recipes.stored.checkpoints import Checkpoint


def sample(checkpoint: Checkpoint, export: Path, request: Request) -> Any:
    plan = checkpoint.plan
    precision = "fp32" if plan.training.precision == "fp32" else "bf16"
    plain = replace(plan, kernels=Kernels(), training=replace(plan.training, precision=precision))
    return published_model(plain, checkpoint.manifest["published"]).sample(export, request)


def save_frames(frames: list[Image], path: Path, plan: Plan[Any, Any]) -> None:
    """Write one frame as a PNG, or several as an MP4."""
    encoded = io.BytesIO()
    if len(frames) == 1:
        frames[0].save(encoded, "png")
    else:
        with av.open(encoded, "w", format="mp4") as clip:
            stream = clip.add_stream("h264", rate=plan.architecture.frame_rate)
            stream.width, stream.height = frames[0].size
            for frame in [*map(av.VideoFrame.from_image, frames), None]:
                clip.mux(stream.encode(frame))
    write_bytes(path, encoded.getvalue())
