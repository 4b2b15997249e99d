"""An emulated machine, and the variables under which a process runs on it."""

import os
from dataclasses import dataclass
from pathlib import Path

from launchers.code import ROOT
from recipes.files.paths import cache_home
from recipes.spec.accelerators import EMULATOR, NVIDIA
from recipes.spec.devices import BUILT_IN, GB, PRESET_GPU, devices

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Machine:
    gpu: str = PRESET_GPU
    num_gpus: int = 1
    memory_gb: float | None = None  # of one GPU, where that is not the table's
    taken_bytes: int = 0  # of that memory, by what the emulator lacks: CUDA's context and NCCL's buffers
    values: bool = False  # whether torch's operators get true results, which only a small model can afford
    alone: bool = False  # whether the emulator stands in for all other ranks

    @property
    def capability(self) -> float:
        """That of the presets' GPU, for a device that is not NVIDIA's or not known."""
        known = devices().get(self.gpu)
        return (known and known.vendor == NVIDIA and known.capability) or BUILT_IN[PRESET_GPU].capability or 0

    def variables(self, library: Path, messages: Path) -> dict[str, str]:
        """The whole environment. `library` is the emulator's file, and `messages` a folder for NCCL's."""
        known = devices().get(self.gpu, BUILT_IN[PRESET_GPU])
        settings = {
            "NAME": f"emulated {self.gpu}",
            "COUNT": self.num_gpus,
            "BYTES": round((self.memory_gb or known.memory_gb) * GB),
            "TAKEN_BYTES": self.taken_bytes,
            "CAPABILITY": round(10 * self.capability),
            "MULTICAST": int(known.can_multicast),
            "VALUES": int(self.values),
            "ALONE": int(self.alone),
            "MESSAGES": messages,
        }
        searched: dict[str, list[str | Path]] = {
            "LD_PRELOAD": [library.name],  # by name, since this variable cannot hold a path with a space
            "LD_LIBRARY_PATH": [library.parent],
            "PATH": [HERE / "bin"],
            "PYTHONPATH": [HERE / "site", ROOT],
        }
        # Here every kernel takes the same time, so what the compiler tunes must reach no cache of a real GPU's.
        kernels = cache_home() / "emulator" / "kernels"
        caches = {"TORCHINDUCTOR_CACHE_DIR": kernels / "inductor", "TRITON_CACHE_DIR": kernels / "triton"}
        remote = {f"TORCHINDUCTOR_{kind}_REMOTE_CACHE": 0 for kind in ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE")}
        ours = {
            EMULATOR: 1,
            **{f"{EMULATOR}_{name}": value for name, value in settings.items()},
            **{name: os.pathsep.join(map(str, [*paths, *_listed(name)])) for name, paths in searched.items()},
            **caches,
            **remote,
            "TRITON_LIBCUDA_PATH": library.parent,
            "NVTE_DISABLE_NVRTC": 1,  # Transformer Engine would compile kernels that never run
            "UB_SKIPMC": 1,  # its TP overlap would pass the driver's handles between the ranks, over sockets
        }
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        return inherited | {name: str(value) for name, value in ours.items()}


def setting(name: str) -> bool:
    """A switch of the machine that this process runs on."""
    return os.getenv(f"{EMULATOR}_{name}") == "1"


def _listed(variable: str) -> list[str]:
    return [*filter(None, [os.getenv(variable)])]
