"""Models in transformers' own class on the emulated GPU: the estimate beside the peak, and the peak beside peft's.

Only their configs are needed, so nothing is downloaded. `python benchmarks/own_class.py [MODEL ...]`
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from launchers.trace import trace  # noqa: E402
from recipes import llm  # noqa: E402
from tests.helpers import put_in_cache  # noqa: E402

QWEN3 = {"vocab_size": 151_936, "num_attention_heads": 32, "head_dim": 128}
CONFIGS = {
    "qwen3-8b": QWEN3
    | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288}
    | {"num_hidden_layers": 36, "num_key_value_heads": 8},
    "qwen3-30b-a3b": QWEN3 | {"model_type": "qwen3_moe", "num_hidden_layers": 48},
    "gemma2-2b": {"model_type": "gemma2"},  # these two are the library's defaults
    "mistral-7b": {"model_type": "mistral"},
}
LORA = {"finetune": "lora", "num_gpus": 1, "global_batch_size": 1}
CASES = [
    ("qwen3-8b", LORA),
    ("qwen3-8b", {"fsdp_double_buffer": True}),
    ("qwen3-30b-a3b", {"finetune": "lora", "fsdp_double_buffer": True}),
    ("gemma2-2b", LORA),
    ("mistral-7b", LORA | {"compile": False}),
]
MOST_MISS = 0.05


def recipe_of(name: str, options: dict) -> "llm.Recipe":
    return llm.finetune_recipe("hf", init_from=f"configs/{name}", gpu="h100", seq_length=4096, max_steps=3, **options)


def peak_of_the_peer() -> None:
    """transformers with each block and the loss compiled, peft, and fused AdamW."""
    from benchmarks.sides.card import Clock, peer

    peer(recipe_of(*CASES[0]), clock := Clock(on_gpu=True))
    print(clock.measured()["peak"])


def main(names: list[str]) -> int:
    with tempfile.TemporaryDirectory() as home:
        for name, config in CONFIGS.items():
            (folder := Path(home, name)).mkdir()
            (folder / "config.json").write_text(json.dumps(config))
            put_in_cache(folder, Path(home, "hub"), f"configs/{name}")
        os.environ |= {"HF_HUB_CACHE": f"{home}/hub", "HF_HUB_OFFLINE": "1"}
        print("| plan | tensors, GB | estimated | peak (emulated) | estimated | miss |\n" + "| --- " * 6 + "|")
        held = []
        for name, options in (case for case in CASES if case[0] in names or not names):
            found = trace(recipe_of(name, options))
            figures = found.tensor_bytes, found.estimated_tensor_bytes, found.peak_bytes, found.estimated_peak_bytes
            miss = found.estimated_peak_bytes / found.peak_bytes - 1
            print(f"| {name} {options} |", *(f"{each / 1e9:.1f} |" for each in figures), f"{miss:+.1%} |", flush=True)
            held.append(abs(miss) <= MOST_MISS)
            if (name, options) == CASES[0]:
                command = [sys.executable, "-m", "launchers.emulator", sys.executable, __file__, "--peer"]
                theirs = int(subprocess.check_output(command, cwd=ROOT).split()[-1])
                print(f"| the same, under transformers and peft | {theirs / 1e9:.1f} | | | | |", flush=True)
                held.append(found.tensor_bytes <= theirs)
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(peak_of_the_peer() if sys.argv[1:] == ["--peer"] else main(sys.argv[1:]))
