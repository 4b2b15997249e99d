"""Uncompiled, the emulated GPU computes true values. So its losses can be held to those of CPU ranks.

On real cards, the compiled cases are held to them too.
"""

import pytest

from tests.gpu.runs import CARDS
from tests.helpers import ROOT, TWINS, recipe_of
from tests.ranks import trained, trained_in

CHATS = ROOT / "examples" / "chats.jsonl"
EAGER, PAIR = {"compile": False, "values": True}, {"num_gpus": 2}
BF16 = {"precision": "bf16", "global_batch_size": 2}
IN_EFFECT = ("fsdp", "fsdp_double_buffer", "nccl_ub", "tp", "pp", "cp", "ep", "grad_precision")


def assert_same_training(run, losses, norms, rel):
    assert run.losses == pytest.approx(losses, rel=rel) and run.grad_norms == pytest.approx(norms, rel=5 * rel)


@pytest.mark.parametrize(("family", "model"), TWINS)
def test_a_gpu_carries_on_as_cpu_ranks_would(runs, tmp_path, real_data, family, model):
    """Each device draws its own first weights, so both start from one checkpoint."""
    shared = {"data": real_data(family, model), "num_gpus": 1, "max_steps": 3, "global_batch_size": 2}
    trained_in(tmp_path, recipe_of(family, model, **shared, stop_after=1))
    on_cpu = trained(recipe_of(family, model, **shared, resume=tmp_path))
    on_gpu = runs.train(family, model, **shared, **EAGER, resume=tmp_path, allow_changes=True)
    assert_same_training(on_gpu, on_cpu.losses, on_cpu.grad_norms, rel=1e-2 if CARDS else 1e-4)  # cuDNN takes TF32


LAYOUTS = [
    ("flux", PAIR | {"fsdp_double_buffer": True}),
    ("llm", PAIR | {"fsdp_double_buffer": True, "finetune": "lora", "recompute": "full"}),
    ("flux", PAIR | {"fsdp": True, "nccl_ub": True, "double_buffer_pool": "megatron"}),  # joint blocks miss the pool
    ("llm", PAIR | {"overlap_param_gather": True}),
    ("llm", PAIR | {"fsdp": True}),
    ("llm", PAIR | {"nccl_ub": True}),
    ("llm", PAIR | {"nccl_symmetric": True}),
    ("llm", PAIR | {"nccl_symmetric": True, "fsdp": True}),
    ("llm", PAIR | {"tp": 2}),
    ("llm", PAIR | {"pp": 2}),
    ("llm", PAIR | {"pp": 2, "vp": 2}),
    ("llm", PAIR | {"cp": 2}),
    ("llm", PAIR | {"cp": 2, "data": CHATS, "pack": True}),
    ("llm", PAIR | {"grad_precision": "bf16"}),
    ("llm", {"offload_layers": 2}),
    ("llama4", PAIR | {"ep": 2}),
]


def case_name(value):
    return value if isinstance(value, str) else ",".join(f"{k}={getattr(v, 'name', v)}" for k, v in value.items())


@pytest.mark.parametrize("compiled", [False, True] if CARDS else [False])
@pytest.mark.parametrize(("family", "options"), LAYOUTS, ids=case_name)
def test_a_layout_trains_as_one_rank_does(runs, family, options, compiled):
    same = {name: value for name, value in options.items() if name in ("finetune", "data", "pack")}
    reference = runs.train(family, **BF16, **EAGER, **same)
    run = runs.train(family, **BF16, **({} if compiled else EAGER), **options)
    assert_same_training(run, reference.losses, reference.grad_norms, rel=0.002)
    named = options.keys() & set(IN_EFFECT)
    assert {name: run.effective[name] for name in named} == {name: options[name] for name in named}
    windows = sum(step["counts"].get("windows", 0) for step in run.ranks[0])  # FSDP registers its slots in step 1
    assert CARDS or not options.get("fsdp") or bool(windows) == ("nccl_symmetric" in options)
    run.assert_steady(may_wait="ep" in options)  # a rank reads how many tokens to send


@pytest.mark.parametrize(
    ("family", "options"), [("llm", {}), ("diffusion", {"model": "tiny-wan", "finetune": "lora"})], ids=case_name
)
def test_fp8_on_torchs_kernels_trains_nearly_as_bf16_does(runs, family, options):
    fp8 = BF16 | EAGER | options | {"precision": "fp8", "kernels": "torch"}
    exact, run = runs.train(family, **BF16, **EAGER, **options), runs.train(family, **fp8)
    assert (run.effective["precision"], run.effective["transformer_engine"]) == ("fp8", False)
    assert_same_training(run, exact.losses, exact.grad_norms, rel=0.02)
    assert run.grad_norms != exact.grad_norms
    sharded = runs.train(family, **fp8, **PAIR, fsdp_double_buffer=True, recompute="full")
    assert_same_training(sharded, run.losses, run.grad_norms, rel=0.002)
    sharded.assert_steady()


@pytest.mark.parametrize(
    "options",
    [{}, PAIR | {"fsdp_double_buffer": True}, PAIR | {"fsdp": True, "precision": "fp8", "kernels": "torch"}],
    ids=case_name,
)
def test_gradients_that_products_write_into_the_buffer_are_autograds(runs, after, options):
    """Only a compiled plan has them. Without the compiler, their kernels have true values."""
    numerics = {name: options[name] for name in options.keys() & {"precision", "kernels"}}
    reference = runs.train("llm", **BF16 | EAGER | numerics)
    uncompiled = after("import torch; torch.compiler.set_stance('force_eager')")
    run = runs.train("llm", **BF16 | options, values=True, customize=uncompiled)
    assert_same_training(run, reference.losses, reference.grad_norms, rel=0.002)
    assert run.grad_norms != reference.grad_norms  # which were rounded to bf16


def test_a_sharded_checkpoint_resumes_on_one_rank(runs):
    first = runs.train("llm", **BF16, **EAGER, **PAIR, fsdp_double_buffer=True, stop_after=2)
    second = runs.train("llm", **BF16, **EAGER, resume=first.folder.path)
    assert first.losses + second.losses == pytest.approx(runs.train("llm", **BF16, **EAGER).losses, rel=0.002)
