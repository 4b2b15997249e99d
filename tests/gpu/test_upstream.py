"""The faults of upstream projects that only a GPU shows. Each test takes one workaround away, as in tests/upstream."""

import sys

import pytest

from tests.gpu.runs import gpu_variables
from tests.gpu.test_flags import FP8, OTHER_SHAPES
from tests.gpu.test_losses import BF16, PAIR
from tests.helpers import run
from tests.ranks import on_ranks


def test_reduce_on_every_stage(runs, after):
    undone = after("from recipes.backend.patches import nemo; nemo.reduce_on_every_stage.undo()")
    first, last = runs.train("llm", **PAIR, pp=2, compile=False, customize=undone).ranks
    assert (len(first[-1]["waits_at"]), last[-1]["waits_at"]) == (1, [])


def test_no_communicators_for_one_rank(runs, after):
    undo = "from recipes.backend.patches import lone_groups; lone_groups.no_communicators_for_one_rank.undo()"
    assert runs.train("llm", compile=False).ranks[0][-1]["connected"] == []
    assert runs.train("llm", compile=False, max_steps=1, customize=after(undo)).ranks[0][-1]["connected"] == [1] * 4


def test_state_stays_on_the_device(runs, after):
    look = """
fit = build.trainer.fit
def fit_and_look(*args):
    fit(*args)
    moments = [share.state for share in build.optimizer.shares[0]]
    tensors = [*build.model.parameters(), *(each for state in moments for each in state.values())]
    assert all(each.is_cuda for each in tensors), "moved to the host"
build.trainer.fit = fit_and_look"""
    runs.train("llm", compile=False, customize=after(look))
    undo = "from recipes.backend.patches import lightning; lightning.state_stays_on_the_device.undo()"
    with pytest.raises(AssertionError, match="moved to the host"):
        runs.train("llm", compile=False, max_steps=1, customize=after(undo + look))


def test_expand_segments(runs, after):
    look = "import torch; torch.ones(1).cuda(); print('expands', torch.cuda.memory_snapshot()[0]['is_expandable'])"
    for options, expands in (({}, True), ({"nccl_ub": True}, False)):
        run = runs.train("llm", compile=False, max_steps=1, customize=after(look), **options)
        assert f"expands {expands}" in run.folder.log(0).read_text()


@pytest.mark.parametrize("options", [{"cuda_graphs": True}, PAIR | {"tp": 2, "tp_comm_overlap": True}], ids=str)
def test_any_shape(runs, after, options):
    without = "import contextlib, recipes.backend.forward_only as f; f.any_shape = contextlib.nullcontext"
    with pytest.raises(AssertionError, match=r"forward_only\.py"):
        runs.train("llm", **BF16 | OTHER_SHAPES | options, customize=after(without))


@pytest.mark.parametrize(
    ("family", "options", "error"), [("llm", {"te_activation": True}, "SwiGLU"), ("llama4", FP8, "save_original_input")]
)
def test_mend_transformer_engine_layers(runs, after, family, options, error):
    without = "import recipes.backend.models.language as m; m.mend_transformer_engine_layers = id"
    with pytest.raises(AssertionError, match=error):
        runs.train(family, **BF16 | options, customize=after(without))


def test_shards_on_host():
    """FSDP has no setting for it."""
    (names,) = on_ranks(1, fsdp_settings)
    assert "fsdp_double_buffer" in names and not [name for name in names if "offload" in name or "cpu" in name]


def fsdp_settings():
    from megatron.core.distributed import DistributedDataParallelConfig

    return list(vars(DistributedDataParallelConfig()))


def test_no_cuda_on_import(tmp_path):
    """With the workaround, every run here shows that its ranks were forked."""
    code = "import torch, bitsandbytes; print(torch.cuda.is_initialized())"
    assert run(sys.executable, "-c", code, env=gpu_variables(tmp_path)).stdout.split()[-1] == "True"


def test_has_captured_graphs(runs, after):
    look = """
from lightning.pytorch.callbacks import LambdaCallback
from recipes.backend.patches.megatron import has_captured_graphs
def before_any_step(trainer, model):
    layer = model.towers[0].blocks[0]
    assert not has_captured_graphs(layer)
    ways_to_ask = [name for name in dir(layer.cudagraph_manager) if "created" in name or "captured" in name]
    raise SystemError(ways_to_ask)
build.trainer.callbacks.append(LambdaCallback(on_train_start=before_any_step))"""
    with pytest.raises(AssertionError, match=r"SystemError: \[\]"):
        runs.train("llm", **BF16, cuda_graphs=True, customize=after(look))
