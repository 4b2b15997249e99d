"""Builds the emulator's library for this Python's torch, the first time that it is needed."""

import hashlib
import json
import os
import re
import subprocess
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from recipes.checks.toolchain import compiler_of
from recipes.files.atomic import drafted
from recipes.files.paths import cache_home
from recipes.spec.faults import Fault, RecipeError, refusal

SOURCES = sorted(Path(__file__).with_name("c").iterdir())
LIBRARY = "libcuda.so.1"
OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")
EMULATED = re.compile(r"_*cuda[A-Z]|cu(?!File)[A-Z]|cublas|cudnn|nccl")
PRODUCT = re.compile(r"cublas.gem[mv].*|cublasGemm.*|cublasLtMatmul|cudnnBackendExecute")
FLAGS = ("-O2", "-shared", "-fPIC", "-Wall", "-Werror", "-Wno-deprecated-declarations", f"-Wl,-soname,{LIBRARY}")


def library() -> Path:
    """Its file in the user's cache. Raises RecipeError if it cannot be built."""
    callers = _callers()
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime) for path in callers]
    digest = hashlib.sha256(repr([stamps, *map(Path.read_bytes, [Path(__file__), *SOURCES])]).encode())
    folder = cache_home() / "emulator" / digest.hexdigest()[:16]
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with drafted(folder) as draft:
                _build(draft, callers)
    except OSError as error:
        if not folder.exists():  # or else another process was quicker
            message = f"cannot build the emulated GPU in {folder.parent}: {error.strerror}"
            raise refusal("emulator", message, "set XDG_CACHE_HOME to a folder that you can write to") from None
    return folder / LIBRARY


def library_for(python: str, variables: Mapping[str, str]) -> Path:
    """The same for another Python, such as an overlay's, under these variables."""
    done = subprocess.run([python, "-m", __name__], env=variables, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise refusal("emulator", f"{python} cannot build the emulated GPU: {done.stderr[-300:]}", "megarecipes doctor")
    found = json.loads(done.stdout.splitlines()[-1])
    if "faults" in found:
        raise RecipeError(Fault(**each) for each in found["faults"])
    return Path(found["library"])


def _folders(package: str) -> list[Path]:
    """Where a package is, without importing it."""
    spec = find_spec(package)
    return [*map(Path, spec.submodule_search_locations or ())] if spec else []


def _callers() -> list[Path]:
    """The libraries that call CUDA: torch's, and Transformer Engine's if it is installed."""
    torch = [path for folder in _folders("torch") for path in sorted(folder.glob("lib/lib*.so"))]
    if not any(path.name == "libtorch_cuda.so" for path in torch):
        raise refusal("emulator", "the emulated GPU needs a CUDA build of torch", "run scripts/setup in the checkout")
    return torch + [path for folder in _folders("transformer_engine") for path in sorted(folder.rglob("*.so"))]


def _includes(draft: Path) -> list[str]:
    """CUDA's headers: those that pip installs beside torch, or else those of the toolkit."""
    folders = [path for folder in _folders("nvidia") for path in sorted(folder.glob("*/include"))]
    # pip's lack crt/, which Triton has, and nv/target, which only device code needs.
    (draft / "nv").mkdir()
    (draft / "nv" / "target").touch()
    if not any((folder / "cuda.h").exists() for folder in folders):
        folders.append(Path(os.getenv("CUDA_HOME") or "/usr/local/cuda", "include"))
    folders += [*(folder / "backends" / "nvidia" / "include" for folder in _folders("triton")), draft]
    return [*(f"-isystem{folder}" for folder in folders), "-D__CUDA_FP8_H__"]  # CUDA 12's would use nv/target


def _build(draft: Path, callers: list[Path]) -> None:
    if not (compiler := compiler_of("CC")):
        raise refusal("emulator", "the emulated GPU is built with a C compiler, and there is none", "install gcc")
    draft.mkdir()
    includes = _includes(draft)
    # Each function that is called, or that the driver has, gets a weak stub that succeeds. The sources replace some.
    called = _run("nm", "--dynamic", "--undefined-only", "--format=posix", *callers)
    driver = _run(compiler, "-E", *includes, "-include", "cuda.h", "-x", "c", os.devnull)
    names = {*re.findall(r"^\w+", called, re.MULTILINE), *re.findall(r"\bCUresult +(cu\w+)", driver)}
    stubs = draft / "stubs.c"
    stubs.write_text(
        "void emulator_count_product(void);\n" + "".join(map(_stub, sorted(filter(EMULATED.match, names))))
    )
    sources = [path for path in SOURCES if path.suffix == ".c"]
    _run(compiler, *FLAGS, *includes, *sources, stubs, "-o", draft / LIBRARY, "-ldl", "-lpthread")
    for name in OTHER_NAMES:
        (draft / name).symlink_to(LIBRARY)


def _stub(name: str) -> str:
    count = "emulator_count_product(); " if PRODUCT.fullmatch(name) else ""
    return f"__attribute__((weak)) int {name}(void) {{ {count}return 0; }}\n"


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr]
        fix = "set CUDA_HOME to the toolkit that torch was built with, or run scripts/setup in the checkout"
        raise refusal("emulator", f"cannot build the emulated GPU: {errors[0][-400:]}", fix)
    return done.stdout


if __name__ == "__main__":
    try:
        print(json.dumps({"library": str(library())}))
    except RecipeError as error:
        print(json.dumps({"faults": [fault.as_json() for fault in error.faults]}))
