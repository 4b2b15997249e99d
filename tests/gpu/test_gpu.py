"""Each twin on one GPU, and two NCCL ranks that share it. The reference is one eager rank on the same card.

All cases but those that say otherwise run with torch set to raise where a step waits for the device.
"""

import json

import pytest

from recipes.files.atomic import write_json
from recipes.spec.family import family_names, find_family
from tests.gpu.runs import ON_CPU, ROOT, Case, Runs

PEAKS = ROOT / "docs" / "gpu-peaks.json"
TWINS = [(name, preset.name) for name in family_names() for preset in find_family(name).presets if preset.is_twin]
BF16, PAIR = {"precision": "bf16"}, {"precision": "bf16", "num_gpus": 2}
EAGER, COMPILED = {"compile": False}, {"compile": True}
CASES = [
    *(Case.of(*twin, **BF16, **COMPILED) for twin in TWINS),
    Case.of("llm", **PAIR, **COMPILED, overlap_param_gather=True),
    Case.of("llm", **PAIR, **EAGER, fsdp=True),
    Case.of("flux", **PAIR, **COMPILED, fsdp_double_buffer=True),
    Case.of("flux", **PAIR, **COMPILED, fsdp_double_buffer=True, finetune="lora", recompute="full"),
    Case.of("llm", **PAIR, **EAGER, nccl_ub=True),
    Case.of("llm", **PAIR, **EAGER, nccl_ub=True, fsdp=True),
    Case.of("llm", **PAIR, tp=2),
    Case.of("llm", **PAIR, **COMPILED, pp=2),
    Case.of("llm", **PAIR, **COMPILED, cp=2),
    Case.of("llama4", **PAIR, ep=2),
    Case.of("llm", **PAIR, **EAGER, grad_precision="bf16"),
    Case.of("diffusion", "tiny-dit", **BF16, **COMPILED, offload_layers=2),
    *(Case.of(family, **BF16, cuda_graphs=True) for family in ("llm", "neva")),  # these need Transformer Engine
    Case.of("llm", **BF16, cuda_graphs=True, finetune="lora"),
]
FIRST_HALF = Case.of("llm", **PAIR, **COMPILED, fsdp_double_buffer=True, stop_after=2)
IN_EFFECT = ("fsdp", "fsdp_double_buffer", "nccl_ub", "tp", "pp", "cp", "ep", "cuda_graphs", "grad_precision")


def reference_of(case):
    tuning = {name: value for name, value in case.options if name == "finetune"}
    return Case.of(case.family, case.model, **BF16, **EAGER, **tuning)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("runs"))
    for item in request.session.items:
        case = item.callspec.params["case"]
        runs.start(case), runs.start(reference_of(case))
    yield runs
    runs.threads.shutdown(cancel_futures=True)
    done = {
        str(case): each.result() for case, each in runs.started.items() if not (each.cancelled() or each.exception())
    }
    if done and not ON_CPU:
        kept = json.loads(PEAKS.read_text()) if PEAKS.exists() else {}
        for name, run in done.items():
            kept.setdefault(run["effective"]["device"], {})[name] = run["peaks"]
        write_json(PEAKS, kept)


def assert_same_training(steps, reference):
    for name, rel in (("loss", 0.01), ("grad_norm", 0.05)):
        assert [step[name] for step in steps] == pytest.approx([step[name] for step in reference["steps"]], rel=rel)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_case_trains_as_one_eager_rank_does(runs, case):
    run, asked = runs[case], dict(case.options)
    assert_same_training(run["steps"], runs[reference_of(case)])
    live, named = run["effective"], asked.keys() & set(IN_EFFECT)
    assert {name: live[name] for name in named} == {name: asked[name] for name in named}
    assert live["compiled_fraction"] == asked.get("compile", False)
    assert (live["backend"], live["ranks"]) == ("gloo" if ON_CPU else "nccl", asked["num_gpus"])


@pytest.mark.parametrize("case", [FIRST_HALF], ids=str)
def test_a_checkpoint_resumes_on_one_rank(runs, case):
    first = runs[case]
    second = runs[Case.of("llm", **BF16, **EAGER, resume=first["folder"])]
    assert_same_training(first["steps"] + second["steps"], runs[reference_of(case)])
