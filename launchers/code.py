"""This program's own code, which jobs and overlays get a copy of."""

import os
import shutil
import site
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OVERLAY_MANIFEST = "overlay.json"


def is_checkout() -> bool:
    """Whether the code stands by itself, and not among packages that suit only one Python."""
    return str(ROOT) not in map(os.path.realpath, site.getsitepackages()) and not (ROOT / OVERLAY_MANIFEST).exists()


def copy_code(packages: Iterable[str], folder: Path) -> None:
    for package in packages:
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / package, folder / package, ignore=litter, dirs_exist_ok=True)
