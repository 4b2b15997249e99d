"""Whether the installed packages can train a plan. None of them is imported."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from recipes.files.memo import remembered
from recipes.spec.faults import Fault, either
from recipes.spec.options import TE, as_typed, flag
from recipes.spec.plan import Plan

PYTHONS = ("3.11", "3.12")
OLDEST_TORCH, NEWEST_TORCH = "2.9", "2.14"
# The backend reaches into these packages, so it runs only on these releases, and on later ones of their series.
REQUIRED = {"nemo_toolkit": "2.7.3", "megatron-core": "0.15.3", "diffusers": "0.43.0", "transformers": "5.27.0"}
TE_SERIES = "2.9"  # the one that this megatron-core declares
REPORTED = ("torch", "torchvision", *REQUIRED, "nemo_run", "lightning", TE, "apex")


def version_of(package: str) -> str | None:
    from importlib import metadata  # too slow for the checking path

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def series(version: str | None) -> tuple[int, ...]:
    """The first two numbers of a version: (2, 9) for 2.9.0a0+nv25.10. Empty for None."""
    return _numbers(version)[:2]


def serves(found: str | None, wanted: str) -> bool:
    """Whether a version is the wanted one, or a later one of its series. A pre-release comes before its release."""
    is_early = _numbers(found) == _numbers(wanted) and bool(re.match(r"[\d.]+(a|b|rc|dev)", found or ""))
    return series(found) == series(wanted) and _numbers(found) >= _numbers(wanted) and not is_early


def _numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:3]))


@dataclass(frozen=True)
class Stack:
    """A Python and its packages, here or at a site."""

    executable: str
    python: str
    packages: Mapping[str, str | None]

    @classmethod
    def here(cls) -> "Stack":
        python = ".".join(map(str, sys.version_info[:3]))
        return cls(
            sys.executable, python, remembered("versions", lambda: {name: version_of(name) for name in REPORTED})
        )


def stack_faults(plan: Plan | None = None, stack: Stack | None = None) -> list[Fault]:
    """How a stack, or else this one, differs from what training, or this plan, needs."""
    stack = stack or Stack.here()
    faults = list(base_faults(stack))
    wrong = [
        f"{name} {wanted} (found {stack.packages.get(name) or 'none'})"
        for name, wanted in REQUIRED.items()
        if not serves(stack.packages.get(name), wanted)
    ]
    if wrong:
        overlay = f"megarecipes overlay FOLDER --python {stack.executable}, and then --overlay FOLDER"
        fix = "run scripts/setup in the checkout, or pip install '.[train]' there" if faults else overlay
        faults.append(Fault("stack", f"training needs {', '.join(wrong)} in {stack.executable}", fix))
    if plan and series(found := stack.packages.get(TE)) != series(TE_SERIES):
        for name, value in plan.needing(TE).items():
            message = f"{as_typed(name, value)} needs Transformer Engine {TE_SERIES}"
            fix = f"use an NVIDIA image that has it (docs/sites.md), or drop {flag(name)}"
            faults.append(Fault("stack", f"{message}, and {stack.executable} has {found or 'none'}", fix))
    return faults


def base_faults(stack: Stack) -> Iterator[Fault]:
    """The faults that no overlay can mend: those of Python, torch and torchvision."""
    where, torch = stack.executable, stack.packages.get("torch")
    fix = "choose another Python or image, or run scripts/setup in the checkout"
    if series(stack.python) not in map(series, PYTHONS):
        yield Fault("stack", f"training needs Python {either(PYTHONS)}, and {where} is {stack.python}", fix)
    if not series(OLDEST_TORCH) <= series(torch) <= series(NEWEST_TORCH):
        message = f"training needs torch {OLDEST_TORCH} to {NEWEST_TORCH}, and {where} has {torch or 'none'}"
        yield Fault("stack", message, fix)
    elif not stack.packages.get("torchvision"):
        yield Fault("stack", f"{where} has no torchvision", f"install the one that was built for torch {torch}")
