"""Adapters with the keys of kohya, ComfyUI, ai-toolkit, musubi-tuner or diffusion-pipe.

diffusers converts such a file once, in a process of its own, and the result is kept in the user's cache.
"""

import hashlib
import subprocess
import sys
from pathlib import Path

from recipes.files.access import PRIVATE_FOLDER
from recipes.files.paths import cache_home
from recipes.stored.weights import WeightsError

PREFIXES = ("lora_unet_", "lora_te", "lora_transformer_", "diffusion_model.")
CONVERTER = "recipes.backend.hf.convert_adapter"
MOST_SECONDS = 600


def converted(file: Path, loader: str) -> Path:
    """The adapter in diffusers' form. `loader` is the name of the class there that reads this model's adapters."""
    with open(file, "rb") as stream:
        result = (
            cache_home() / "adapters" / f"{loader}-{hashlib.file_digest(stream, 'sha256').hexdigest()[:32]}.safetensors"
        )
    if not result.exists():
        print("converting the adapter's keys, which is done once", file=sys.stderr, flush=True)
        try:
            result.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            command = [sys.executable, "-m", CONVERTER, loader, str(file), str(result)]
            done = subprocess.run(
                command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=MOST_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise WeightsError(f"cannot convert {file}: {error}") from None
        if done.returncode:
            raise WeightsError(f"diffusers cannot convert {file}: {done.stderr.strip().splitlines()[-1][:300]}")
    return result
