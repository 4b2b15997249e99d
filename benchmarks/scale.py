"""The work of a step on many emulated H100s: a preset's, beside torchtitan's. Times are modelled from the counts.

`python benchmarks/scale.py [PRESET ...] [--fp8]`. docs/work.md says how to install torchtitan for it.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.__main__ import NOT_RUN
from benchmarks.work import GPU, HEADER, ONE_RANK, ratios_row, row
from launchers.emulator.build import library
from launchers.emulator.machine import Machine
from launchers.emulator.timeline import Work, replay
from launchers.trace import trace
from recipes import flux, llama4, llm
from recipes.spec.devices import BUILT_IN, GB, Device


class Setting(NamedTuple):
    """One of torchtitan's."""

    recompute: str  # its mode, or "alternate" for every second block
    micro_batch: int = 1
    tp: int = 1
    ep: int = 1


# For each preset: our family, torchtitan's name and flavor for it, and the settings to try.
PEERS = {
    "flux-schnell": (flux, "flux flux-schnell", [Setting("none"), Setting("full", 8)]),
    "llama3-8b": (llm, "llama3 8B", [Setting("selective", 2), Setting("none")]),
    "llama3-70b": (llm, "llama3 70B", [Setting("full"), Setting("selective", tp=2), Setting("selective", tp=4)]),
    "llama4-scout": (llama4, "llama4 17bx16e", [Setting("full", 4, ep=8), Setting("alternate", ep=16)]),
}
# Our best settings, like the peer's, are the best of a few that were tried.
OURS: dict[str, dict] = {
    "flux-schnell": {"recompute": "cheap"},
    "llama3-8b": {},
    "llama3-70b": {"tp": 2, "cp": 1, "recompute": "all-but-attention", "recompute_layers": 39},
    "llama4-scout": {"text_only": True, "tp": 1, "ep": 8, "micro_batch_size": 4, "recompute_layers": 46},
}
OURS_IN_FP8 = {"llama3-70b": {"cp": 1, "recompute": "all-but-attention", "offload_layers": 79}}
LENGTH, PATCHES = 8192, 4096  # of a sequence, and of an image of 1,024 pixels a side
# As on our side: modulations, routers, and what is in no block.
IN_BF16 = "output,img_mod,txt_mod,modulation,final_layer,_in,router"
FLOAT8 = ["--model.converters=quantize.linear.float8", f"--quantize.linear.float8.filter_fqns={IN_BF16}"]
FLOAT8 += [
    f"--quantize.linear.float8.{name}"
    for name in ("enable_fsdp_float8_all_gather", "precompute_float8_dynamic_scale_for_fsdp")
]
# torchtitan's published runs, with their tokens a second on each GPU. Those H100s have 96 GB of slower memory.
PUBLISHED = {("llama3 8B", 8, Setting("selective", 2)): 6667, ("llama3 70B", 256, Setting("full", 16, 8)): 597.3}
PUBLISHED_GPU = replace(BUILT_IN[GPU], memory_gb=96 * 2**30 / GB, memory_gb_s=2400)


def titan(
    model: str, gpus: int, setting: Setting, samples: int, device: Device, is_fp8: bool = False
) -> tuple[Work, int] | None:
    """The work of a step of so many samples, and the peak of its tensors. None if it does not fit."""
    (recompute, batch, tp, ep), (name, flavor) = setting, model.split()
    length = PATCHES if name == "flux" else LENGTH
    flags = [f"--model.name={name}", f"--model.flavor={flavor}", f"--parallelism.tensor_parallel_degree={tp}"]
    flags += [f"--parallelism.expert_parallel_degree={ep}"]
    flags += [f"--training.local_batch_size={batch}", f"--training.seq_len={length}"]
    mode, option = ("selective", 2) if recompute == "alternate" else (recompute, "op")
    flags += [f"--activation_checkpoint.mode={mode}", f"--activation_checkpoint.selective_ac_option={option}"]
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(GPU, 8, device.memory_gb, alone=True)
        variables = machine.variables(library(), Path(folder)) | ONE_RANK | {"WORLD_SIZE": str(gpus)}
        command = [sys.executable, "-m", "benchmarks.sides.titan", *flags, *(FLOAT8 if is_fp8 else [])]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if "OutOfMemoryError" in done.stderr:
            return None
        if done.returncode:
            sys.exit(f"torchtitan failed on {flavor}:\n{done.stderr[-4000:]}")
        two, one = (replay(Path(folder, name), device) for name in ("step.log", "half.log"))
        peak = json.loads(Path(folder, "measured.json").read_text())["peak"]
    return two.beyond(one, samples / (batch * gpus // tp) - 2), peak


def main(words: list[str]) -> int:
    presets, is_fp8 = [each for each in words if each != "--fp8"], "--fp8" in words
    if unknown := set(presets) - set(PEERS):
        sys.exit(f"there is no peer for {min(unknown)}; give {' or '.join(PEERS)}")
    if not find_spec("torchtitan"):
        print("torchtitan is not installed; docs/work.md says how to", file=sys.stderr)
        return NOT_RUN
    for (model, gpus, setting), published in () if words else PUBLISHED.items():
        work, _ = titan(model, gpus, setting, setting.micro_batch * gpus // setting.tp, PUBLISHED_GPU)
        rate = setting.micro_batch * LENGTH / setting.tp / work.modelled_seconds
        print(
            f"torchtitan's {model} on {gpus}: {rate:,.0f} tokens/s modelled, {rate / published - 1:+.0%} from its own"
        )
    print(HEADER)
    held = []
    fp8 = {"precision": "fp8", "kernels": "torch", "tp": 1} if is_fp8 else {}
    for preset in presets or PEERS:
        options = (OURS | OURS_IN_FP8 if is_fp8 else OURS)[preset] | fp8
        family, model, settings = PEERS[preset]
        recipe = family.pretrain_recipe(preset, gpu=GPU, fsdp_double_buffer=True, **options)
        found, peers = trace(recipe), []
        print(row(f"{preset}, ours", found.work, found.tensor_bytes), flush=True)
        for setting in settings:
            name = "torchtitan with {} recompute, micro batch {}, TP {}, EP {}".format(*setting)
            peer = titan(
                model, recipe.hardware.num_gpus, setting, recipe.batch.global_batch_size, BUILT_IN[GPU], is_fp8
            )
            print(row(name, *peer) if peer else f"| {name} | does not fit |", flush=True)
            peers += [peer] if peer else []
        fastest = min(peers, key=lambda each: each[0].modelled_seconds)
        held.append(ratios_row((found.work, found.tensor_bytes), fastest, (0.95, 1)))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
