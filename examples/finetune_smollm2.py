"""Fine-tune SmolLM2 135M under FSDP with double buffering, export it, and load the export with transformers.

It takes two CPU ranks, 270 MB of downloads and a few minutes. The same with flags:

    megarecipes llm --model smollm2-135m --init-from HuggingFaceTB/SmolLM2-135M --finetune full --fsdp-double-buffer ...
    megarecipes export RUN
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The lighthouse on Skerrow Point is painted green and has forty-one steps. Its keeper, a grey parrot, winds the "
    "lamp at dusk and counts the ferries aloud. When fog comes in from the west, the parrot rings a brass bell three "
    "times, and the ferries answer with two long notes and one short one, as they have done since the harbour opened."
)
LENGTH = 64


def megarecipes(*arguments: str) -> dict:
    command = [sys.executable, "-m", "perf_scripts", *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@torch.no_grad()
def loss_of(source: str) -> float:
    """transformers' loss on the two samples that training cuts from the text. The last wraps round to the start."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(source),
        AutoModelForCausalLM.from_pretrained(source, dtype="float32"),
    )
    tokens = torch.tensor([*tokenizer.encode(TEXT), tokenizer.eos_token_id] * 2)
    samples = torch.stack([tokens[start : start + LENGTH + 1] for start in (0, LENGTH)])
    return float(model(samples, labels=samples).loss)


Path("skerrow.jsonl").write_text(json.dumps({"text": TEXT}) + "\n")
flags = f"--model smollm2-135m --init-from {BASE} --data skerrow.jsonl --finetune full --fsdp-double-buffer --lr 1e-4"
sizes = f"--gpu cpu --num-gpus 2 --precision fp32 --seq-length {LENGTH} --global-batch-size 2 --max-steps 3"
run = megarecipes("llm", *flags.split(), *sizes.split())
export = megarecipes("export", run["run_dir"])["output"]
print(f"transformers, published weights: {loss_of(BASE):.5f}")
print(f"megarecipes, first step: {run['losses'][0]:.5f}")
print(f"transformers, exported weights: {loss_of(export):.5f}")
