"""Whether the installed packages can train a plan. None of them is imported."""

import os
import shutil
import sys

from recipes.spec.faults import Fault, either
from recipes.spec.options import as_typed, flag
from recipes.spec.parts import TE
from recipes.spec.plan import Plan

# The backend reaches into these packages, so it runs on no other release series.
REQUIRED = {"nemo_toolkit": "2.7", "megatron-core": "0.15", "diffusers": "0.36", "transformers": "4.57"}


def version_of(package: str) -> str | None:
    from importlib import metadata  # too slow for the checking path

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def stack_faults(plan: Plan | None = None) -> list[Fault]:
    """How the installed packages differ from what training, or this recipe, needs. Imports none of them."""
    found = {name: version_of(name) for name in REQUIRED}
    wrong = [
        f"{name} {REQUIRED[name]} (found {version or 'none'})"
        for name, version in found.items()
        if not f"{version}.".startswith(f"{REQUIRED[name]}.")
    ]
    faults = []
    if wrong or not version_of("torch"):
        fix = "run scripts/setup in the checkout, or pip install '.[train]' there"
        faults.append(Fault("stack", f"training needs {', '.join(wrong or ['torch'])} in {sys.executable}", fix))
    if plan and not version_of("transformer_engine"):
        for name, value in plan.needing(TE).items():
            message = f"{as_typed(name, value)} needs Transformer Engine, which {sys.executable} does not have"
            faults.append(Fault("stack", message, f"pip install 'transformer_engine[pytorch]', or drop {flag(name)}"))
    return faults


def compiler_faults(plan: Plan) -> list[Fault]:
    """torch builds a CPU's kernels with a C++ compiler, and Triton builds a GPU's launchers with a C compiler."""
    variable, usual = ("CXX", ["g++"]) if plan.hardware.is_cpu else ("CC", ["gcc", "clang"])
    names = [os.environ[variable]] if variable in os.environ else usual
    if not plan.kernels.compile or any(map(shutil.which, names)):
        return []
    message = f"--compile needs a compiler, and there is no {either(names)} on PATH"
    return [Fault("compiler", message, f"install {usual[0]}, or name one in {variable}; or --no-compile")]
