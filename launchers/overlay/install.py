"""Fills the draft of an overlay, which holds our code already. The site's Python runs this, from that draft."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import recipes
from launchers.code import OVERLAY_MANIFEST, ROOT
from launchers.overlay.folder import DESCRIBE, Overlay
from recipes.checks.installed import REQUIRED, Stack, base_faults, series, serves
from recipes.spec.faults import RecipeError, plural, refusal

# What training needs, but for torch and all that only torch needs. So nothing here is tuned to a site.
PINS = Path(__file__).with_name("pins.txt")
FAULTS = "faults.json"  # in the draft, if it was refused
TRIAL = "import nemo_run, launchers.worker; from recipes.backend.loading import import_families; import_families()"


def pins() -> dict[str, str]:
    lines = (line.partition("==") for line in PINS.read_text().splitlines() if not line.startswith("#"))
    return {plain_name(name): version for name, _, version in lines}


def plain_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def distributions(path: list[str]) -> dict[str, metadata.Distribution]:
    """The packages that a Python finds on this path, by name."""
    found = reversed(list(metadata.distributions(path=path)))
    return {plain_name(each.metadata["Name"]): each for each in found if each.metadata["Name"]}


def lacking(pinned: dict[str, str], path: list[str]) -> set[str]:
    """The pinned packages that the path has not, has in another series, or has in a release that training refuses."""
    present = {name: each.version for name, each in distributions(path).items()}
    refused = {plain_name(name) for name, least in REQUIRED.items() if not serves(present.get(plain_name(name)), least)}
    return {name for name, pin in pinned.items() if name in refused or series(present.get(name)) != series(pin)}


def clashing(pinned: dict[str, str], path: list[str]) -> set[str]:
    """The pinned packages on either side of a requirement that is not met on this path."""
    requirement_of = import_module("packaging.requirements").Requirement  # one of the pins, so it has just come
    present, found = distributions(path), set()
    for name in pinned.keys() & present.keys():
        for needed in map(requirement_of, present[name].requires or ()):
            other = plain_name(needed.name)
            applies = other in pinned and (not needed.marker or needed.marker.evaluate({"extra": ""}))
            if applies and not needed.specifier.contains(present[other].version, prereleases=True):
                found |= {name, other}
    return found


def fill(draft: Path, spare_pip: str, image: str | None) -> None:
    # An overlay on the caller's PYTHONPATH is no part of the site.
    site = [entry for entry in sys.path if entry != str(draft) and not Path(entry, OVERLAY_MANIFEST).exists()]
    if faults := list(base_faults(Stack.here())):
        raise RecipeError(faults)
    pinned, packages = pins(), draft / ".packages"
    wanted = lacking(pinned, site)
    sys.path.insert(0, str(packages))
    while True:
        print(f"installing {plural(len(wanted), 'package')} of {len(pinned)}; the site has the others", flush=True)
        _install([f"{name}=={pinned[name]}" for name in sorted(wanted)], packages, spare_pip)
        if not (more := clashing(pinned, [str(packages), *site]) - wanted):
            break
        wanted |= more
    for entry in packages.iterdir():
        if entry.name != "bin":  # such programs would start without the overlay
            entry.rename(draft / entry.name)
    shutil.rmtree(packages)
    print("importing NeMo and Megatron over the site's torch", flush=True)
    inherited = [entry for entry in os.getenv("PYTHONPATH", "").split(os.pathsep) if entry in site]
    variables = {"PYTHONPATH": os.pathsep.join([str(draft), *filter(None, inherited)]), "PYTHONSAFEPATH": "1"}
    variables["PYTHONDONTWRITEBYTECODE"] = ""  # jobs may find the overlay read-only, so this is what compiles it
    said = _run(["-c", f"{TRIAL}; {DESCRIBE}"], variables, "the import", "try another Python or image")
    stack, installed = Stack(**json.loads(said.splitlines()[-1])), {name: pinned[name] for name in sorted(wanted)}
    Overlay(draft, recipes.__version__, stack, platform.machine(), image, installed).save()


def _install(requirements: list[str], target: Path, spare_pip: str) -> None:
    shutil.rmtree(target, ignore_errors=True)  # pip cannot add to a folder that packages share, such as google/
    target.mkdir()
    pip = ["-m", "pip"] if find_spec("pip") or not os.path.exists(spare_pip) else [spare_pip]
    options = ["--no-deps", "--no-compile", "--no-user", "--ignore-installed", "--quiet", "--target", str(target)]
    # NVIDIA's images hold pip to their own versions, which are not changed here.
    variables = {"PIP_CONSTRAINT": os.devnull, "PIP_REQUIRE_VIRTUALENV": "0"}
    fix = "make the overlay where pip reaches a package index, and carry it over with --archive"
    if requirements:
        _run([*pip, "install", *options, *requirements], variables, "pip", fix)


def _run(arguments: list[str], variables: dict[str, str], what: str, fix: str) -> str:
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = re.sub(r"//[^/\s]*@", "//", " | ".join(done.stderr.strip().splitlines()[-4:]))  # an index's password
        raise refusal("overlay", f"{what} failed in {sys.executable}: {said[-700:]}", fix)
    return done.stdout


def main(spare_pip: str, image: str) -> None:
    try:
        fill(ROOT, spare_pip, image or None)
    except RecipeError as error:
        (ROOT / FAULTS).write_text(json.dumps([fault.as_json() for fault in error.faults]))
        sys.exit(2)
