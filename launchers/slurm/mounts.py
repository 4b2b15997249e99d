"""The paths that a job reads, and the mounts that show them to a container."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from recipes.api.recipe import Recipe
from recipes.checks.downloads import downloads
from recipes.datasets.indexed import token_prefix
from recipes.files.paths import is_hub_id
from recipes.spec.faults import Fault, plural
from recipes.stored.hub import Repository, cache_folder

MOST_MOUNTS = 100
MOST_HOPS = 40  # of a chain of links, as in Linux


def input_paths(recipe: Recipe) -> list[str]:
    """The files and folders that the workers read."""
    paths = recipe.changed(lambda option: option.path and option.name != "memory_profile_dir")
    if getattr(recipe.data, "encoded", False) and not os.path.exists(paths.get("encoders", "")):
        paths.pop("encoders", None)  # they only name what made the features
    named = []
    for name, value in paths.items():
        if name == "data":
            named += [source.path for source in recipe.data.sources]
        elif name == "val_data" or not is_hub_id(value):
            named.append(value)
    return list(dict.fromkeys(named))


def hub_cache(recipe: Recipe, cluster: Cluster) -> str | None:
    """The Hugging Face cache that the launch fills for the job. None through SSH, where the cluster has its own."""
    return str(cache_folder()) if downloads(recipe) and not cluster.host else None


def mounts(recipe: Recipe, cluster: Cluster, launch: Launch) -> list[str]:
    """The container's mounts: each input's folder at its own path, where its links lead, and the user's."""
    if not cluster.runtime:
        return []
    inputs = input_paths(recipe)
    # Images often stand beside the file that names them.
    folders = [os.path.dirname(path) if _is_file(path) else path for path in inputs]
    folders += filter(None, [recipe.records.memory_profile_dir, launch.overlay, hub_cache(recipe, cluster)])
    sources = {folder: folder for folder in folders}  # by their place in the container
    if not cluster.host:
        given = [[*mount.split(":"), mount][1] for mount in cluster.mounts]
        for path in [*inputs, *(str(Repository(each.name).cached_at) for each in downloads(recipe))]:
            _add_link_targets(path, sources, given)
    return list(dict.fromkeys([*(f"{source}:{place}" for place, source in sources.items()), *cluster.mounts]))


def _add_link_targets(path: str, sources: dict[str, str], given: list[str]) -> None:
    """Mount the folders that the links at or below `path` lead to, where the container will look for them."""
    pending, walked = [(path, path)], set()  # a path here, and its place in the container
    while pending and len(sources) <= MOST_MOUNTS:
        path, place = pending.pop()
        for _ in range(MOST_HOPS):
            if place in sources or not os.path.islink(path):  # a mount shows what its source leads to
                break
            target = os.readlink(path)
            path = os.path.join(os.path.dirname(path), target)
            place = os.path.normpath(os.path.join(os.path.dirname(place), target))
            if os.path.exists(path) and not _is_within(place, [*sources, *given]):
                source, at = (path, place) if os.path.isdir(path) else map(os.path.dirname, (path, place))
                sources[at] = os.path.realpath(source)
        if os.path.isdir(path) and os.access(path, os.R_OK) and (real := os.path.realpath(path)) not in walked:
            walked.add(real)
            with os.scandir(path) as entries:
                below = [each.name for each in entries if each.is_symlink() or each.is_dir()]
            pending += [(os.path.join(path, name), os.path.join(place, name)) for name in sorted(below, reverse=True)]


def _is_within(path: str, folders: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _is_file(path: str) -> bool:
    from recipes.datasets.formats import format_of

    return (
        path.lower().endswith((".json", ".jsonl", ".yaml", ".yml"))
        or bool(format_of(Path(path)) and not os.path.isdir(path))
        or bool(token_prefix(Path(path)))
        or os.path.isfile(path)
    )


def path_faults(recipe: Recipe, cluster: Cluster, launch: Launch) -> Iterator[Fault]:
    for path in filter(None, [*input_paths(recipe), launch.overlay]):
        if cluster.host and not os.path.isabs(path):
            yield Fault(
                "slurm", f"{path} is relative, and the job starts in its run folder", "give its whole path there"
            )
    run_dirs = cluster.remote_dir or "" if cluster.host else os.path.abspath(launch.log_dir)
    own = [mount for mount in mounts(recipe, cluster, launch) if mount not in cluster.mounts]
    for mount in [f"{run_dirs}:", *own] if cluster.runtime else []:
        if re.search(r"[,\n]|:.*:", mount):
            message = f"{mount.removesuffix(':')!r} cannot be mounted: it has a comma, a colon or a line break"
            yield Fault("slurm", message, "rename it")
    if len(own) > MOST_MOUNTS:
        message = f"links in the inputs lead to over {plural(MOST_MOUNTS, 'folder')}, such as {own[-1].split(':')[1]}"
        yield Fault("slurm", message, "give --mounts a folder that holds them all")
    if re.search(r"[%\\\n]", run_dirs):
        yield Fault("slurm", f"Slurm would rewrite the %, \\ or line break in {run_dirs!r}", "choose another folder")
