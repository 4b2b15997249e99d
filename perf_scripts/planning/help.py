"""A family's --help: examples, and the flags that most runs need."""

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from recipes.api.factories import make_recipe
from recipes.spec.data import Captioned
from recipes.spec.family import Family, find_family
from recipes.spec.options import Option

# By title, each flag with a few words. A family shows those that it has.
USUAL = {
    "what to train": {
        "model": "a preset; see below",
        "data": "your data; batches are synthetic without it",
        "finetune": "train all weights or LoRA adapters, from the preset's published weights",
        "init_from": "fine-tune this folder or Hugging Face id",
        "resume": "carry on from this run folder",
    },
    "how to train; these follow the size of the data when unset": {
        "epochs": "passes over the data; or give --max-steps",
        "global_batch_size": "samples in a step",
        "lr": "the peak learning rate",
    },
    "the samples": {
        "seq_length": "the most tokens in a sample",
        "pack": "put several chats into each sequence",
        "height": "in pixels; also --width",
        "buckets": "keep each picture near its own shape",
        "show_samples": "show the first samples as the model will see them",
    },
    "following and keeping it": {
        "val_fraction": "hold out this share, and measure its loss",
        "sample_prompt": "sample this before and after training",
        "save_every": "keep a checkpoint every N steps",
        "wandb": "log to Weights & Biases; also --tensorboard",
    },
    "where to run; memory options are chosen to fit when unset": {
        "gpu": "the type, such as h100 or rtx-4090; detected for a local run",
        "num_gpus": "how many",
        "fsdp_double_buffer": "shard the model with FSDP, through persistent buffers",
        "account": "submit to Slurm; also --partition and --time-limit",
    },
    "before you queue": {
        "dry_run": "check the plan and show it",
        "rehearse": "train a tiny model with the same flags, on CPU ranks",
        "trace": "start the full job on an emulated GPU",
    },
}


def short_help(family: Family, options: Mapping[str, Option], placeholder_of: Callable[[Option], str]) -> str:
    command, data = f"megarecipes {family.name}", "photos/" if issubclass(family.data, Captioned) else "chats.jsonl"
    start = "" if family.presets[0].published else " --init-from MODEL"
    lines = [
        "examples:",
        f"  {command} --finetune lora{start} --data {data} --dry-run",
        f"  {command} --finetune lora{start} --data {data} --val-fraction 0.05",
        f"  {command} --fsdp-double-buffer --account ACCOUNT --partition PARTITION",
        f"  {command} --resume runs/RUN",
        f"\nusage: {command} [flags]\nTrains {family.summary}.",
    ]
    for title, flags in USUAL.items():
        lines.append(f"\n{title}:")
        for option, text in ((options[name], text) for name, text in flags.items() if name in options):
            typed = option.flag if option.kind is bool else f"{option.flag} {placeholder_of(option)}"
            lines.append(f"  {typed:<27}{text}")
    presets = (*family.presets, *family.open_presets[:1])
    lines += ["\npresets:", *(f"  {each.name:<27}{each.summary}" for each in presets if not each.is_twin)]
    twins = ", ".join(each.name for each in presets if each.is_twin)
    lines += textwrap.wrap(
        f"tiny ones, for trying things out: {twins}",
        110,
        initial_indent="  ",
        subsequent_indent="  ",
        break_on_hyphens=False,
    )
    return "\n".join([*lines, "\n--help-all lists every flag, with its default.\n"])


def with_default(option: Option, family: Family) -> Option:
    """The option with its default in its help: its value in the plan of the family's first preset."""
    value = _first_settings(family.name).get(option.name, option.default)
    if value is None or value == () or not option.negatable:
        return option
    shown = ("off", "on")[value] if option.kind is bool else ",".join(value) if option.kind is tuple else value
    return replace(option, help=f"{option.help} (default: {shown})")


@cache
def _first_settings(family: str) -> dict[str, Any]:
    return make_recipe(find_family(family), None, {}).settings
