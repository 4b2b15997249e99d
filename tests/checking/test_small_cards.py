"""What the planner moves to the host, and what a refusal offers, where a model is too large for its card."""

import json

import pytest

from launchers.machine import host_faults
from tests.gpu.small_cards import CASES, MOST_MISS, TRACED, recipe_for, write_data
from tests.helpers import dry_run, recipe_of

FLUX = "flux --model flux-dev -f lora --gpu rtx-4090 --num-gpus 1"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    write_data(home := tmp_path_factory.mktemp("data"))
    return home


@pytest.mark.parametrize("name", CASES)
def test_the_estimate_has_not_drifted_from_the_recorded_trace(home, name):
    """After a change to what the planner chooses, run `python benchmarks/small_cards.py`."""
    recipe, recorded = recipe_for(name, home), json.loads(TRACED.read_text())[name]
    assert recorded["peak_bytes"] <= recipe.hardware.gpu_memory_gb * 1e9
    assert recipe.estimate().peak_bytes == pytest.approx(recorded["peak_bytes"], rel=MOST_MISS)


def test_only_as_many_blocks_are_swapped_as_it_takes_and_nothing_is_quantized():
    plan = dry_run(FLUX).json["plan"]
    count = plan["memory"]["swap_blocks"]
    assert plan["tuning"]["quantize"] is None and 0 < count < 57
    fewer = dry_run(FLUX, "--swap-blocks", count - 1).json
    assert "little-room" in [each["rule"] for each in fewer["warnings"]] or fewer["plan"]["memory"]["offload_layers"]


def test_what_changes_the_losses_is_offered_before_more_gpus():
    (fault,) = dry_run("flux --model flux-dev -f full --gpu rtx-4090 --num-gpus 1").json["faults"]
    assert fault["fix"].index("--finetune lora") < fault["fix"].index("--num-gpus")
    outcome = dry_run("llm --model llama3-70b -f lora --gpu rtx-4090 --num-gpus 1 --seq-length 2048").json
    assert "--quantize" in outcome["command"] and "--num-gpus 1 " in outcome["command"]


def test_a_host_that_cannot_hold_the_swapped_blocks_is_refused():
    """The blocks of FLUX dev have 11.8 billion parameters."""
    recipe = recipe_of("flux", "flux-dev", finetune="lora", gpu="rtx-4090", num_gpus=1, swap_blocks=57)
    assert host_faults(recipe, 32 * 10**9) == []
    (fault,) = host_faults(recipe, 24 * 10**9)
    assert "23.7 GB" in fault.message and fault.fix.changes == ({"quantize": "nf4"},)
    assert host_faults(recipe.replace(quantize="nf4"), 24 * 10**9) == []
