"""The pins of an overlay. To remake both lists from this environment, set MEGARECIPES_UPDATE_GOLDEN=1."""

import os
import re
import sys
from importlib import metadata

from packaging.requirements import Requirement

from launchers.overlay.install import PINS, distributions, pins, plain_name
from tests.helpers import ROOT

# A site has these, built for each other. setuptools comes with torch, and does not work from PYTHONPATH.
OF_THE_SITE = re.compile(r"torch|torchvision|triton|cuda-.*|setuptools")
REMAKE = "tests/checking/test_pins.py remakes this file"


def needed_by(requirement, found):
    """The names that a requirement brings in on either Python, each with its extras."""
    name = plain_name(requirement.name)
    for extra in {"", *requirement.extras} if not OF_THE_SITE.fullmatch(name) else ():
        if (name, extra) not in found:
            found.add((name, extra))
            for each in map(Requirement, metadata.requires(name) or ()):
                pythons = [{"python_version": v, "python_full_version": f"{v}.9"} for v in ("3.11", "3.12")]
                if not each.marker or any(each.marker.evaluate({"extra": extra} | python) for python in pythons):
                    needed_by(each, found)
    return found


def test_the_pins_are_all_that_training_needs_beside_the_sites_own():
    needed = {name for name, _ in needed_by(Requirement("megarecipes[train]"), set())} - {"megarecipes"}
    if os.getenv("MEGARECIPES_UPDATE_GOLDEN"):
        lines = {name: f"{name}=={each.version}\n" for name, each in sorted(distributions(sys.path).items())}
        others = [line for name, line in lines.items() if name not in {*needed, "megarecipes", "pip", "setuptools"}]
        PINS.write_text(f"# What an overlay may hold. {REMAKE}.\n" + "".join(map(lines.get, sorted(needed))))
        heading = f"# The versions that the tests pass with. {REMAKE}.\n-c {PINS.relative_to(ROOT)}\n"
        (ROOT / "constraints.txt").write_text(heading + "".join(others))
    assert pins() == {name: metadata.version(name) for name in needed}


def test_nothing_that_is_tuned_to_a_site_is_pinned():
    tuned = r"torch|torchvision|.*triton|cuda-.*|nvidia-(cu|nccl|nvshmem|nvjit|nvtx).*|transformer-engine.*|apex"
    assert len(pins()) > 100 and [name for name in pins() if re.fullmatch(tuned, name)] == []
