"""This program's own code, which jobs and overlays get a copy of."""

import os
import shutil
import site
import sys
from collections.abc import Iterable
from pathlib import Path

from recipes.spec.family import ENTRY_POINTS, added_families

ROOT = Path(__file__).resolve().parents[1]
OVERLAY_MANIFEST = "overlay.json"


def is_checkout() -> bool:
    """Whether the code stands by itself, and not among packages that suit only one Python."""
    return str(ROOT) not in map(os.path.realpath, site.getsitepackages()) and not (ROOT / OVERLAY_MANIFEST).exists()


def copy_code(packages: Iterable[str], folder: Path) -> None:
    for package in packages:
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / package, folder / package, ignore=litter, dirs_exist_ok=True)


def copy_added_family(name: str, folder: Path) -> None:
    """If the family is another package's, copy that package with its entry point. The nodes' Python may lack it."""
    if not (entry := added_families().get(name)):
        return
    top = sys.modules[entry.module.partition(".")[0]]
    for path in getattr(top, "__path__", ()):
        shutil.copytree(path, folder / top.__name__, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    if not hasattr(top, "__path__"):
        shutil.copy(str(top.__file__), folder)
    record = folder / "added_family-0.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Name: added-family\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[{ENTRY_POINTS}]\n{name} = {entry.value}\n")
