"""Writes another trainer's adapter in diffusers' form. `recipes.stored.foreign_adapters` runs this."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

from recipes.backend import stack


def convert(loader: str, source: Path, target: Path) -> None:
    import torch
    from diffusers import loaders
    from diffusers.utils import (
        convert_state_dict_to_diffusers,
        convert_state_dict_to_peft,
        convert_unet_state_dict_to_peft,
    )
    from safetensors.torch import load_file

    from recipes.backend.weights.files import write_tensors

    tensors = load_file(source)
    # diffusers would leave these out, with a warning.
    if others := [key for key in tensors if not re.search(r"lora[_.](down|up|A|B)\.weight$|\.alpha$", key)]:
        sys.exit(f"it is not plain LoRA: it has {others[0]}")
    for key in [key for key in tensors if key.endswith(".alpha")]:  # its converters do not all keep these
        down = next(name for name in tensors if re.fullmatch(re.escape(key[:-5]) + r"lora[_.](down|A)\.weight", name))
        rank = len(tensors[down])
        tensors[down], tensors[key] = tensors[down].float() * (float(tensors[key]) / rank), torch.tensor(float(rank))
    read = getattr(loaders, loader).lora_state_dict
    if "StableDiffusion" in loader:
        found = read(tensors, unet_config=SimpleNamespace(layers_per_block=2))[0]
        text = {key: found.pop(key) for key in list(found) if key.startswith("text_encoder")}
        tensors = convert_unet_state_dict_to_peft(found)
        tensors |= convert_state_dict_to_peft(convert_state_dict_to_diffusers(text)) if text else {}
    else:
        tensors = read(tensors)
    write_tensors(target, {key: tensor.clone() for key, tensor in tensors.items()})


if __name__ == "__main__":
    stack.patch_imports()
    convert(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
