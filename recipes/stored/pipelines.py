"""Which pipeline of diffusers a model belongs to. Models with the same shapes may be trained in different ways."""

import contextlib
import re
from pathlib import Path
from typing import Any

from recipes.files.memo import remembered
from recipes.models.denoiser import Denoiser
from recipes.stored.hub import Repository, json_object
from recipes.stored.weights import WeightsError


def other_pipeline(model: Denoiser, name: str) -> str | None:
    """What the model at `name` is, if its pipeline or its name shows that it is not trained as this one is."""
    path, index = Path(name), index_of(name)
    kind, parts = (
        str(index.get("_class_name", "")),
        [key for key, value in index.items() if value and value != [None] * 2],
    )
    clues = " ".join([*path.parts[-1 - _is_part(path) :], kind, *parts])
    found = [what for pattern, what in model.relatives.items() if re.search(pattern, clues, re.IGNORECASE)]
    found += [f"a {kind}"] if kind and model.pipeline and not re.fullmatch(model.pipeline, kind) else []
    found += [
        f"a pipeline with {key} {index[key]}"
        for key, value in model.pipeline_settings().items()
        if index.get(key, value) != value
    ]
    return found[0] if found else None


def index_of(name: str, fetches: bool = False) -> dict[str, Any]:
    """The model_index.json of the pipeline that `name` is, or is a part of. Empty if there is none."""

    def read() -> dict[str, Any]:
        with contextlib.suppress(WeightsError):  # the rule of --init-from says so
            home = str(Path(name).parent) if _is_part(Path(name)) else name
            return json_object(file) if (file := Repository(home, fetches).file("", "model_index.json")) else {}
        return {}

    return remembered(("pipeline", name, fetches), read)


def _is_part(path: Path) -> bool:
    return re.fullmatch(r"transformer(_\d)?|unet", path.name) is not None
