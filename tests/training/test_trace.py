"""`--trace`, and the quick estimate against it."""

import json
from pathlib import Path

import pytest

from launchers.trace import beside_estimate
from tests.helpers import FULL_PRESETS, ROOT, dry_run, recipe_of
from tests.ranks import on_ranks

TRACED = ROOT / "docs" / "traced-peaks.json"
TUNINGS = {"full": {}, "lora": {"finetune": "lora"}}
MOST_LOW, MOST_HIGH = 0.03, 0.05


def assert_close(recipe, stage, traced):
    miss = beside_estimate(recipe, stage, traced).estimated_tensor_bytes / traced - 1
    assert -MOST_LOW <= miss <= MOST_HIGH


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize(("family", "model"), FULL_PRESETS)
def test_every_preset_is_estimated_as_it_was_traced(family, model, tuning):
    """Tracing them all takes many minutes. After a change to a preset, run `python benchmarks/traces.py PRESET`."""
    found = json.loads(TRACED.read_text())["presets"][model][tuning]
    assert_close(recipe_of(family, model, **TUNINGS[tuning]), found["stage"], found["tensor_bytes"])


def traced_on_rank(recipe, stage):
    from recipes.backend.tracing.step import traced_bytes

    return traced_bytes(recipe, stage)


@pytest.mark.parametrize(
    ("family", "model", "options"),
    [
        ("llm", "llama3-8b", {"num_layers": 2, "fsdp": False, "pack": True}),
        ("diffusion", "wan-1.3b", {"num_layers": 4, "frames": 9}),  # diffusers' blocks, recomputed and compiled
        ("llama4", "llama4-scout", {"num_layers": 2, "text_only": True, "pp": 2}),
    ],
)
def test_a_shallow_preset_is_estimated_as_it_is_traced_now(family, model, options):
    recipe = recipe_of(family, model, **options)
    stage = recipe.parallelism.pp - 1
    assert_close(recipe, stage, *on_ranks(1, traced_on_rank, recipe, stage))


HOARDER = """
import torch
from lightning.pytorch.callbacks import LambdaCallback

def customize(build):
    hoard = []
    build.trainer.callbacks.append(LambdaCallback(on_train_start=lambda *_: hoard.append(torch.ones(25 * 10**9))))
"""


def test_the_flag_sees_what_a_customization_holds(tmp_path):
    Path(tmp_path, "own.py").write_text(HOARDER)
    line = "llm --model smollm2-135m --gpu h100 --num-layers 1 --no-compile --trace --customize"
    outcome = dry_run(line, f"{tmp_path}/own.py:customize")
    found, estimate = outcome.json["trace"], outcome.json["estimate"]
    assert found["tensor_bytes"] - 100e9 == pytest.approx(found["estimated_tensor_bytes"], rel=0.2)
    assert found["peak_bytes"] == found["tensor_bytes"] + estimate["bytes"]["reserve"]
    assert "trace" in [warning["rule"] for warning in outcome.json["warnings"]]
    assert f"{found['peak_bytes'] / 1e9:.1f} GB traced" in outcome.stderr
