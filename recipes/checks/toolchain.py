"""What a job needs to build its kernels as it starts, and whether a machine has that."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Collection
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from recipes.spec.accelerators import NVIDIA
from recipes.spec.devices import vendor_of
from recipes.spec.faults import Fault
from recipes.spec.features.fsdp import without_user_buffers
from recipes.spec.fixes import advice, use
from recipes.spec.plan import Plan

COMPILERS = {"CC": ["gcc", "clang"], "CXX": ["g++"]}
DRIVER = "libcuda.so.1"


def compiler_of(variable: str) -> str | None:
    """The path of the compiler that CC or CXX stands for."""
    names = [os.environ[variable]] if variable in os.environ else COMPILERS[variable]
    return next(filter(None, map(shutil.which, names)), None)


def _has_python_headers() -> bool:
    return Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()


def _triton_finds_the_driver() -> bool:
    """Triton looks in TRITON_LIBCUDA_PATH, or else where ldconfig says, or else in LD_LIBRARY_PATH."""
    folders = [*filter(None, [os.getenv("TRITON_LIBCUDA_PATH")])]
    if not folders and os.path.exists("/sbin/ldconfig"):
        listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, errors="replace").stdout
        folders = [os.path.dirname(line.split()[-1]) for line in listing.splitlines() if DRIVER in line]
        folders = folders or os.getenv("LD_LIBRARY_PATH", "").split(os.pathsep)
    return any(Path(folder, DRIVER).exists() for folder in folders)


class Tool(NamedTuple):
    is_here: Callable[[], object]
    name: str
    fix: str


TOOLS = {
    "CC": Tool(lambda: compiler_of("CC"), "a C compiler", "install gcc, or name one in CC"),
    "CXX": Tool(lambda: compiler_of("CXX"), "a C++ compiler", "install g++, or name one in CXX"),
    "Python.h": Tool(_has_python_headers, "Python.h", "install this Python's headers, such as Debian's python3-dev"),
    "triton": Tool(lambda: find_spec("triton"), "Triton", "install the triton package that this torch requires"),
    "libcuda": Tool(
        _triton_finds_the_driver,
        f"{DRIVER} where Triton looks for it",
        f"give --env TRITON_LIBCUDA_PATH=FOLDER, for the folder that has the driver's {DRIVER}",
    ),
}
OF_A_PYTHON = ("Python.h", "triton")  # these come with it to any machine that shares it


def lacking_here() -> list[str]:
    return [key for key, tool in TOOLS.items() if not tool.is_here()]


def tools_for(plan: Plan) -> dict[str, tuple[list[str], str]]:
    """For each flag of the plan that builds something: the tools that it takes, and how to do without it."""
    if plan.hardware.is_cpu:
        return {"--compile": (["CXX", "Python.h"], use(compile=False))} if plan.kernels.compile else {}
    triton = ["CC", "Python.h", "triton", *(["libcuda"] if vendor_of(plan.hardware.gpu) == NVIDIA else [])]
    needs = {"--compile": (triton, use(compile=False))} if plan.kernels.compile else {}
    if plan.kernels.library == "te":  # it has Triton kernels, and compiles some of its functions
        needs["--kernels te"] = triton, advice("drop the flags that need Transformer Engine, and give --no-compile")
    return needs | ({"--nccl-ub": (["CC"], without_user_buffers(plan))} if plan.sharding.nccl_ub else {})


def toolchain_faults(plan: Plan, among: Collection[str] = TOOLS) -> list[Fault]:
    """The faults of this machine, for the tools `among` these."""
    needed = {key for keys, _ in tools_for(plan).values() for key in keys if key in among}
    return faults_without(plan, [key for key in needed if not TOOLS[key].is_here()], "this machine has")


def faults_without(plan: Plan, lacking: Collection[str], who_has: str) -> list[Fault]:
    """A fault for each flag of the plan that needs a tool which is `lacking`."""
    faults = []
    for flag, (keys, without) in tools_for(plan).items():
        if tools := [TOOLS[key] for key in keys if key in lacking]:
            message = f"{flag} needs {' and '.join(tool.name for tool in tools)}, and {who_has} none"
            faults.append(Fault("compiler", message, "; ".join([*(tool.fix for tool in tools), f"or {without}"])))
    return faults
