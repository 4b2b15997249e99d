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

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.__main__ import NOT_RUN
from benchmarks.work import GPU, HEADER, ONE_RANK, ratios_row, row
from launchers.emulator.build import library
from launchers.emulator.machine import Machine
from launchers.emulator.timeline import Work, replay
from launchers.trace import trace
from recipes import flux, llm
from recipes.spec.devices import BUILT_IN, GB, Device

# For each preset, torchtitan's name for it, and the settings to try: TP, the micro batch, and what is recomputed.
PEERS = {
    "flux-schnell": ("flux-schnell", [(1, 1, "none"), (1, 8, "full")]),
    "llama3-8b": ("8B", [(1, 2, "selective"), (1, 1, "none")]),
    "llama3-70b": ("70B", [(1, 1, "full"), (2, 1, "selective"), (4, 1, "selective")]),
}
# Our best settings, like the peer's, are the best of a few that were tried.
OURS: dict[str, dict] = {
    "flux-schnell": {"fsdp_double_buffer": True, "recompute": "cheap"},
    "llama3-8b": {"fsdp_double_buffer": True},
    "llama3-70b": {
        "fsdp_double_buffer": True,
        "tp": 2,
        "cp": 1,
        "recompute": "all-but-attention",
        "recompute_layers": 42,
    },
}
OURS_IN_FP8 = {"llama3-70b": {"fsdp_double_buffer": True, "cp": 1, "recompute": "all-but-attention"}}
LENGTH, PATCHES = 8192, 4096  # of a sequence, and of an image of 1,024 pixels a side
IN_BF16 = "output,img_mod,txt_mod,modulation,final_layer,_in"  # as on our side: modulations, and what is in no block
FLOAT8 = ["--model.converters=quantize.linear.float8", f"--quantize.linear.float8.filter_fqns={IN_BF16}"]
FLOAT8 += [
    f"--quantize.linear.float8.{name}"
    for name in ("enable_fsdp_float8_all_gather", "precompute_float8_dynamic_scale_for_fsdp")
]
# torchtitan's published runs, with their tokens a second on each GPU. Those H100s have 96 GB of slower memory.
PUBLISHED = {("8B", 8, (1, 2, "selective")): 6667, ("70B", 256, (8, 16, "full")): 597.3}
PUBLISHED_GPU = replace(BUILT_IN[GPU], memory_gb=96 * 2**30 / GB, memory_gb_s=2400)


def titan(
    flavor: str, gpus: int, setting: tuple[int, int, str], samples: int, device: Device, is_fp8: bool = False
) -> tuple[Work, int] | None:
    """The work of a step of so many samples, and the peak of its tensors. None if it does not fit."""
    tp, batch, recompute = setting
    name, length = ("flux", PATCHES) if flavor.startswith("flux") else ("llama3", LENGTH)
    flags = [f"--model.name={name}", f"--model.flavor={flavor}", f"--parallelism.tensor_parallel_degree={tp}"]
    flags += [f"--training.local_batch_size={batch}", f"--training.seq_len={length}"]
    flags += [f"--activation_checkpoint.mode={recompute}", "--activation_checkpoint.selective_ac_option=op"]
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
    for (flavor, gpus, (tp, batch, recompute)), published in () if words else PUBLISHED.items():
        work, _ = titan(flavor, gpus, (tp, batch, recompute), batch * gpus // tp, PUBLISHED_GPU)
        rate = batch * LENGTH / tp / work.modelled_seconds
        print(
            f"torchtitan's {flavor} on {gpus}: {rate:,.0f} tokens/s modelled, {rate / published - 1:+.0%} from its own"
        )
    print(HEADER)
    held = []
    fp8 = {"precision": "fp8", "kernels": "torch", "tp": 1} if is_fp8 else {}
    for preset in presets or PEERS:
        options = (OURS | OURS_IN_FP8 if is_fp8 else OURS)[preset] | fp8
        recipe = (flux if preset.startswith("flux") else llm).pretrain_recipe(preset, gpu=GPU, **options)
        flavor, settings = PEERS[preset]
        found, peers = trace(recipe), []
        print(row(f"{preset}, ours", found.work, found.tensor_bytes), flush=True)
        for setting in settings:
            name = "torchtitan with TP {}, micro batch {}, {} recompute".format(*setting)
            peer = titan(
                flavor, recipe.hardware.num_gpus, setting, recipe.batch.global_batch_size, BUILT_IN[GPU], is_fp8
            )
            print(row(name, *peer) if peer else f"| {name} | does not fit |", flush=True)
            peers += [peer] if peer else []
        fastest = min(peers, key=lambda each: each[0].modelled_seconds)
        held.append(ratios_row((found.work, found.tensor_bytes), fastest, (0.95, 1)))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
