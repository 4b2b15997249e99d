"""A data set of the Hugging Face Hub, which `datasets` fetches into a folder that is then read as any other."""

import os
import re
from pathlib import Path

from recipes.datasets.index.progress import say
from recipes.files.access import PRIVATE_FOLDER
from recipes.files.atomic import drafted
from recipes.spec.faults import refusal, some
from recipes.spec.fixes import drop

HELD_OUT = ("validation", "valid", "val", "dev", "test")


def fetched(name: str, home: Path, held_out: bool, may_fetch: bool) -> Path:
    """The folder in `home` with its train split, or else its first held-out one. One that is there is used as it is."""
    folder = home / name.replace("/", "--") / ("held-out" if held_out else "train")
    if folder.is_dir():
        return folder
    if not may_fetch:
        raise refusal("data", f"{name} is no path, and has not been fetched", drop("skip_import_checkpoint"))
    say(f"{name} is no path here, so it is fetched from the Hugging Face Hub into {folder}")
    try:
        from datasets import load_dataset

        splits = load_dataset(name)
        if not (split := next((each for each in (HELD_OUT if held_out else ["train"]) if each in splits), None)):
            raise LookupError(f"its splits are {some(list(splits))}")
        home.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        folder.parent.mkdir(exist_ok=True)
        with drafted(folder) as draft:
            splits[split].save_to_disk(os.fspath(draft))
    except ImportError:
        raise refusal("data", f"{name} is no path, and an id needs `datasets`", "pip install '.[data]'") from None
    except Exception as error:  # the library raises many unrelated types
        cause = re.sub(r"\s+", " ", str(error))[:300]
        fix = "correct the path or the id; export HF_TOKEN for a gated one; or name a folder that save_to_disk wrote"
        raise refusal("data", f"{name} is no path, and cannot be fetched from the Hub: {cause}", fix) from None
    return folder
