"""A resumed run keeps the values that it had, where a new run of a later release would get others."""

from collections.abc import Mapping
from typing import Any

from recipes.files.memo import remembered
from recipes.spec.family import Family, find_family
from recipes.spec.faults import RecipeError
from recipes.spec.settings import Implied
from recipes.stored.checkpoints import last_checkpoint


def kept_by(run: str, family: str) -> dict[str, Any]:
    """Those values of a run's last checkpoint. The rules name one that cannot be read."""
    try:
        plan = checkpoint.plan if (checkpoint := last_checkpoint(run)) else None
    except RecipeError:
        return {}
    if not plan or plan.family != family:
        return {}
    kept = {}
    for name, value in plan.settings.items():
        # A value that was given is for the user to give again. The file of --init-adapter may have gone.
        cases = {"always": True, "unless given": not plan.was_given(name), "with an adapter": plan.saving.init_adapter}
        if cases.get(find_family(family).options[name].inherited or ""):
            kept[name] = value
    return kept


def inherited(given: Mapping[str, Any], family: Family) -> Implied:
    run = given.get("resume")
    kept = remembered(("kept", run, family.name), lambda: kept_by(run, family.name)) if run else {}
    return {name: (value, "--resume") for name, value in kept.items()}
