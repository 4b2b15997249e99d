"""A finished overlay, and whether a launch can use it."""

import json
import os
import subprocess
import sys
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import recipes
from launchers.code import OVERLAY_MANIFEST, is_checkout
from recipes.checks.installed import Stack, series, stack_faults
from recipes.checks.toolchain import faults_without
from recipes.files.atomic import write_json
from recipes.spec.faults import Fault, refusal
from recipes.spec.plan import Plan

VERSION = 1
REMAKE = "make it with `megarecipes overlay`"
DESCRIBE = "import json; from recipes.checks.installed import Stack; print(json.dumps(vars(Stack.here())))"
LACKING = "from recipes.checks.toolchain import lacking_here; print(json.dumps(lacking_here()))"


@dataclass(frozen=True)
class Overlay:
    path: Path
    release: str  # of the megarecipes in it
    stack: Stack  # what its Python finds, with the overlay on its path
    machine: str
    image: str | None  # that it was made in
    installed: dict[str, str]  # the version of each package in it

    @classmethod
    def open(cls, path: str | Path) -> "Overlay":
        try:
            stored = json.loads(Path(path, OVERLAY_MANIFEST).read_bytes())
            if (version := stored.pop("version")) == VERSION:
                return cls(Path(path), **stored | {"stack": Stack(**stored["stack"])})
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            raise refusal("overlay", f"{path} is not an overlay: it has no sound {OVERLAY_MANIFEST}", REMAKE) from None
        message = f"the overlay {path} has version {version}, and this release reads version {VERSION}"
        raise refusal("overlay", message, "upgrade megarecipes")

    def save(self) -> None:
        stored = {name: value for name, value in asdict(self).items() if name != "path"}
        write_json(self.path / OVERLAY_MANIFEST, {"version": VERSION, **stored})

    @property
    def python_here(self) -> str:
        """The Python that it was made for; or this one, if it was made in an image or on another machine."""
        is_here = not self.image and os.path.exists(self.stack.executable)
        return self.stack.executable if is_here else sys.executable

    def local_faults(self, plan: Plan, tools: Collection[str]) -> list[Fault]:
        """What stops a Python of this machine from training the plan with the overlay. That Python is asked.

        Of the tools that build kernels, only the given ones count.
        """
        if self.release != recipes.__version__ and not is_checkout():  # the workers would run the overlay's copy
            return [Fault("overlay", f"{self.path} holds megarecipes {self.release}, not this release", REMAKE)]
        path = os.pathsep.join(filter(None, [str(self.path), os.getenv("PYTHONPATH")]))
        variables = os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
        question = f"{DESCRIBE}; {LACKING}"
        asked = subprocess.run([self.python_here, "-c", question], env=variables, capture_output=True, text=True)
        if asked.returncode:
            return [Fault("overlay", f"{self.python_here} cannot use {self.path}: {asked.stderr[-200:]}", REMAKE)]
        described, lacking = map(json.loads, asked.stdout.splitlines()[-2:])
        stack = Stack(**described)
        unbuildable = faults_without(plan, {*lacking} & {*tools}, f"{self.python_here} finds")
        return self.mismatches(stack, os.uname().machine) or stack_faults(plan, stack) or unbuildable

    def mismatches(self, stack: Stack, machine: str) -> list[Fault]:
        """A fault if its compiled packages do not suit this Python."""
        if (series(stack.python), machine) == (series(self.stack.python), self.machine):
            return []
        made_for = f"Python {self.stack.python} on {self.machine}"
        message = f"{self.path} is for {made_for}, and {stack.executable} is {stack.python} on {machine}"
        return [Fault("overlay", message, f"{REMAKE}, for the Python that the workers run")]
