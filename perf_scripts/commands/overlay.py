"""add megarecipes and the packages that a site's Python lacks, in a folder over its own torch"""

import os
import re
import sys
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any

from launchers.overlay.folder import Overlay
from launchers.overlay.make import compression_of, make_overlay, pack
from launchers.slurm.cluster import Cluster
from perf_scripts.planning.config import merge
from perf_scripts.planning.parser import CLUSTER, Parser
from recipes.files.paths import absolute
from recipes.spec.family import built_in_names, find_family
from recipes.spec.faults import RecipeError, plural, refusal
from recipes.spec.options import accept, flag, make_part, option, options_of

FOR_SRUN = ("account", "partition", "qos", "constraint", "reservation")
OF_THE_SITE = ("python", "container_image", "container", "mounts", *FOR_SRUN)
SRUN_MINUTES = 30


@dataclass(frozen=True)
class Packing:
    archive: str | None = option(
        None, "also write it to this .tar.gz or .tar.xz; given alone, packs an overlay that exists", path=True
    )


def run(arguments: list[str], report: dict[str, Any]) -> None:
    folder, cluster, archive, names_site = _parse(arguments)
    if archive:
        compression_of(archive)
    if archive and not names_site and folder.exists():
        overlay = Overlay.open(folder)
    else:
        overlay = make_overlay(folder, partial(_python_in, cluster), cluster.container_image)
    if archive:
        pack(overlay, archive)
    stack = overlay.stack
    report |= {"state": "succeeded", "overlay": str(folder), "installed": overlay.installed, "stack": asdict(stack)}
    image = f" --container-image {quote(overlay.image)}" if overlay.image else ""
    rows = {
        "holds": f"megarecipes and {plural(len(overlay.installed), 'package')}",
        "over": f"{stack.executable}: Python {stack.python}, torch {stack.packages['torch']}",
        "to train": f"--overlay {quote(str(folder))}{image}; or {folder / 'bin' / 'megarecipes'}",
    } | ({"archive": str(archive)} if archive else {})
    print("\n".join([f"the overlay is in {folder}", *(f"  {name:<15}{text}" for name, text in rows.items())]))


def _parse(arguments: list[str]) -> tuple[Path, Cluster, Path | None, bool]:
    """The folder, the site's settings, the archive, and whether a flag named the site."""
    site = [each for each in options_of(Cluster) if each.name in OF_THE_SITE]
    site = [replace(each, help="the Python that has torch") if each.name == "python" else each for each in site]
    parser = Parser("overlay", __doc__, {"site": [CLUSTER, *site], "packing": options_of(Packing)})
    parser.add_argument("folder", metavar="FOLDER", help="where the overlay goes; one that is there is replaced")
    command = parser.command(arguments)
    folder = Path(os.path.realpath(absolute(parser.parse_known_args(arguments)[0].folder)))
    merged = merge(find_family(built_in_names()[0]), command)  # a profile's other keys are for training
    given, faults = accept(parser.options, {k: v for k, v in merged.values.items() if k in parser.options}, "overlay")
    if merged.faults + faults:
        raise RecipeError(merged.faults + faults)
    cluster = make_part(Cluster, given)
    if "host" in merged.values:
        raise refusal("overlay", "an overlay is made on the machine that runs the command", "run it on the login node")
    usable = {"python", "archive", *(OF_THE_SITE if cluster.runtime else ())}
    for name in command.values.keys() - usable.difference(FOR_SRUN if cluster.runtime == "apptainer" else ()):
        raise refusal("overlay", f"{flag(name)} has no effect here, with this --container-image", f"drop {flag(name)}")
    if re.search(r"[,:\n]" if cluster.runtime else ":", str(folder)):
        raise refusal("overlay", f"{str(folder)!r} cannot be on a path or in a list of mounts", "choose a plainer name")
    archive = absolute(given["archive"]) if "archive" in given else None
    if archive and (archive.is_relative_to(folder) or not archive.parent.is_dir()):
        raise refusal("overlay", f"--archive {archive} cannot be written", "name a file beside the overlay")
    return folder, cluster, archive, bool(given.keys() - {"archive"})


def _python_in(cluster: Cluster, draft: Path) -> list[str]:
    if not cluster.container_image:
        return [os.path.expanduser(cluster.python or sys.executable)]
    image, python = cluster.container_image, cluster.python or "python"
    mounts = ",".join([f"{draft}:{draft}", *cluster.mounts])
    if cluster.runtime == "apptainer":
        return ["apptainer", "exec", "--bind", mounts, image, python]
    job = [f"--{name}={value}" for name in FOR_SRUN if (value := getattr(cluster, name))]
    container = [f"--container-image={image}", f"--container-mounts={mounts}"]
    return ["srun", "--ntasks=1", "--mem=16G", f"--time={SRUN_MINUTES}", *job, *container, python]
