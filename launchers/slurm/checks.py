"""What is known against a job without asking the cluster."""

import os
from collections.abc import Iterator
from dataclasses import asdict

from launchers.credentials import holds_a_secret, spells_out_a_secret
from launchers.overlay.folder import REMAKE, Overlay
from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from launchers.slurm.findings import Findings
from launchers.slurm.mounts import path_faults
from recipes.api.recipe import Recipe
from recipes.checks.installed import Stack, stack_faults
from recipes.spec.faults import Fault, RecipeError
from recipes.spec.options import flag


def job_faults(recipe: Recipe, cluster: Cluster, launch: Launch) -> list[Fault]:
    if faults := list(_secret_faults(cluster)):
        return faults  # and no other, whose message might repeat the secret
    faults = [*cluster.faults(recipe), *path_faults(recipe, cluster, launch)]
    try:
        overlay = Overlay.open(launch.overlay) if launch.overlay and not cluster.host else None
    except RecipeError as error:
        return [*faults, *error.faults]
    if findings := Findings.remembered(cluster, launch):
        return faults + findings.faults_for(recipe, cluster)
    return faults + (_overlay_faults(overlay, recipe, cluster) if overlay else [])


def _secret_faults(cluster: Cluster) -> Iterator[Fault]:
    for name, value in asdict(cluster).items():
        is_secret = spells_out_a_secret if name == "setup" else holds_a_secret
        if isinstance(value, str | tuple) and is_secret(value if isinstance(value, str) else " ".join(value)):
            fix = "export it in the shell, which the job inherits; in --setup, write its variable as '$NAME'"
            yield Fault("secret", f"{flag(name)} holds what looks like a secret, and goes into the job's script", fix)


def _overlay_faults(overlay: Overlay, recipe: Recipe, cluster: Cluster) -> list[Fault]:
    """What the overlay's own record tells, where the job runs the Python that it was made for."""
    if overlay.image and not cluster.container_image:
        return [Fault("overlay", f"{overlay.path} was made in {overlay.image}", f"give --container-image; or {REMAKE}")]
    if overlay.image != cluster.container_image or cluster.python not in (None, overlay.stack.executable):
        return []
    if not (overlay.image or cluster.python) and overlay.python_here != overlay.stack.executable:
        return overlay.mismatches(Stack.here(), os.uname().machine)
    return stack_faults(recipe, overlay.stack)
