"""Makes an overlay, by running `install` in the site's Python. The folder appears whole, or not at all."""

import json
import os
import shutil
import subprocess
import tarfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from shlex import quote

from launchers.code import OVERLAY_MANIFEST, copy_code
from launchers.overlay.folder import Overlay
from launchers.overlay.install import FAULTS
from recipes.files.atomic import drafted
from recipes.spec.faults import Fault, RecipeError, either, refusal

START = "import sys; sys.path[0] = sys.argv[1]; from launchers.overlay.install import main; main(*sys.argv[2:])"
COMMAND = """\
#!/bin/sh
overlay=$(dirname "$(dirname "$(readlink -f "$0")")")
python={python}
[ -x "$python" ] || python=python3
PYTHONPATH="$overlay${{PYTHONPATH:+:$PYTHONPATH}}" exec "$python" -P -m perf_scripts "$@"
"""
COMPRESSIONS = {".tar": "", ".tar.gz": "gz", ".tgz": "gz", ".tar.xz": "xz"}


def make_overlay(folder: Path, python_in: Callable[[Path], list[str]], image: str | None) -> Overlay:
    """`python_in(draft)` is the command that starts the site's Python where it can write to the draft."""
    if (
        os.path.lexists(folder)
        and not (folder / OVERLAY_MANIFEST).exists()
        and (not folder.is_dir() or any(folder.iterdir()))
    ):
        raise refusal("overlay", f"{folder} exists, and is not an overlay", "name a new folder")
    earlier = folder.with_name(f".{folder.name[:50]}.{os.getpid()}.earlier")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with drafted(folder) as draft:
            copy_code(("recipes", "launchers", "perf_scripts"), draft)
            _fill(draft, python_in(draft), image)
            (draft / "bin").mkdir()
            command = draft / "bin" / "megarecipes"
            command.write_text(COMMAND.format(python=quote(Overlay.open(draft).stack.executable)))
            command.chmod(0o755)
            if folder.exists():
                folder.rename(earlier)
    except OSError as error:
        raise refusal("overlay", f"cannot write {folder}: {error.strerror or error}", "name another folder") from None
    shutil.rmtree(earlier, ignore_errors=True)
    return Overlay.open(folder)


def _fill(draft: Path, python: list[str], image: str | None) -> None:
    if not shutil.which(python[0]):
        raise refusal("overlay", f"there is no program {python[0]}", "correct --python, or --container")
    pip = find_spec("pip")  # for a Python that has none of its own
    spare_pip = os.path.dirname(str(pip.origin)) if pip else ""
    command = [*python, "-c", START, str(draft), spare_pip, image or ""]
    done = subprocess.run(command, stdout=2, stderr=subprocess.PIPE, text=True, errors="replace")
    if (draft / FAULTS).exists():
        raise RecipeError(Fault(**fault) for fault in json.loads((draft / FAULTS).read_text()))
    if not (draft / OVERLAY_MANIFEST).exists():
        said = " | ".join(done.stderr.strip().splitlines()[-3:])[-500:] or f"it exited with {done.returncode}"
        raise refusal("overlay", f"{python[0]} made no overlay: {said}", "name a Python 3.11 or 3.12 that has torch")


def compression_of(archive: Path) -> str:
    for suffix, compression in COMPRESSIONS.items():
        if archive.name.lower().endswith(suffix):
            return compression
    raise refusal(
        "overlay", f"--archive {archive.name} is not named as an archive", f"end it in {either(COMPRESSIONS)}"
    )


def pack(overlay: Overlay, archive: Path) -> None:
    """Write an archive that unpacks to one folder, of the overlay's name."""
    mode = f"w:{compression_of(archive)}"
    try:
        with drafted(archive) as draft, tarfile.open(draft, mode) as tar:  # type: ignore[call-overload]
            tar.add(overlay.path, overlay.path.name)
    except OSError as error:
        raise refusal("overlay", f"cannot write {archive}: {error.strerror}", "give another --archive") from None
