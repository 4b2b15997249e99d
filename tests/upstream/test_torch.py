import os
import sys
from datetime import timedelta
from inspect import signature
from unittest import mock

import pytest

from launchers.emulator.build import library_for
from launchers.emulator.machine import Machine
from tests.gpu.runs import emulated
from tests.helpers import ROOT, SITE_PYTHON, run
from tests.upstream.helpers import in_ranks


@in_ranks()
def test_weight_behind():
    import torch

    weight = torch.nn.Parameter(torch.ones(2, 2))
    assert weight.T._base is weight
    assert not [name for name in dir(weight) if "base" in name and not name.startswith("_")]


@in_ranks()
def test_count_gradient_hooks():
    import torch

    assert [name for name in dir(torch.Tensor) if "hooks" in name and not name.startswith("_")] == []


@in_ranks()
def test_allocation_history():
    from torch.cuda import memory

    assert "max_entries" in signature(memory._record_memory_history_impl).parameters and memory._dump_snapshot
    assert not {"record_memory_history", "dump_snapshot"} & set(dir(memory))


@in_ranks()
def test_version_of():
    import torch

    tensor = torch.ones(1)
    assert tensor.add_(1)._version == 1 and not [name for name in dir(tensor) if name.startswith("version")]


@in_ranks()
def test_many_tensors():
    import torch

    assert not [name for name in dir(torch) if name.startswith("foreach")]


@in_ranks()
def test_flash_attention_of_last():
    import torch
    from torch.nn.attention.bias import causal_lower_right

    query, keys = torch.ones(1, 1, 2, 8), torch.ones(1, 1, 4, 8)
    with (
        mock.patch("torch.nn.attention.bias.can_use_flash_attention", return_value=True),
        mock.patch.object(torch.ops.aten, "_scaled_dot_product_flash_attention", return_value=[query]) as kernel,
    ):
        torch.nn.functional.scaled_dot_product_attention(query, keys, keys, causal_lower_right(2, 4))
    assert kernel.call_args.kwargs["is_causal"]  # so that is how torch itself asks for the lower right
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda: causal_lower_right(2, 4), fullgraph=True, backend="eager")()


@in_ranks()
def test_independent_sizes():
    import torch

    graphs = []
    double = torch.compile(lambda x: x * 2, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    double(torch.ones(4, 4)), double(torch.ones(4, 5))
    assert len(graphs) == 2


@in_ranks()
def test_gradients_of_compiled_functions():
    """Without one argument, later releases have the fault too, in a Function that has a side effect."""
    import torch
    from torch._dynamo.variables import higher_order_ops as tracing

    from recipes.backend.patches.torch import gradients_of_compiled_functions

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, seen):
            seen.append(x.sum())
            doubled = x.clone()
            doubled += x
            return doubled

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2, None

    def gradient():
        usual = getattr(tracing, name := "speculate_subgraph_with_auto_output_flattening")

        def as_in_2_11(*args, filter_aliased_intermediates=False, **options):
            return usual(*args, **options)

        torch.compiler.reset()
        x = torch.ones(1, requires_grad=True)
        with mock.patch.object(tracing, name, as_in_2_11):
            torch.compile(lambda x: Doubled.apply(x, []), fullgraph=True, backend="aot_eager")(x).backward()
        return x.grad.item()

    assert gradient() == 2
    gradients_of_compiled_functions.undo()
    assert gradient() == 0


TWO_LAYOUTS = """
import torch
from launchers.emulator.inside.counters import counters
from recipes.backend.patches.torch import one_layout_for_cudnn_gradients

def drawn(heads):
    return torch.randn(2, 256, heads, 64, device="cuda", dtype=torch.bfloat16).transpose(1, 2)

def backward(gradient):
    inputs = [drawn(4).requires_grad_() for _ in range(3)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        output = torch.nn.functional.scaled_dot_product_attention(*inputs)
    before = counters()
    torch.autograd.grad(output, inputs, gradient)
    return (counters() - before)["cudnn_plans"], (counters() - before)["launches"]

usual, sliced = drawn(4), drawn(12)[:, :4]
found = [backward(usual), backward(sliced)]
one_layout_for_cudnn_gradients()
print([*found, backward(usual), backward(sliced)])
"""


def test_one_layout_for_cudnn_gradients(overlay, tmp_path):
    """The new plans and the copies of each call. The oldest torch makes neither for the second layout."""
    with mock.patch.dict(os.environ, PYTHONPATH=f"{ROOT}:{overlay}"):
        variables = Machine(alone=True).variables(library_for(str(SITE_PYTHON), os.environ), tmp_path)
    outcome = run(SITE_PYTHON, "-c", TWO_LAYOUTS, env=variables)
    assert outcome.stdout.splitlines()[-1:] == ["[(1, 0), (0, 0), (0, 0), (0, 1)]"], outcome.stderr
    outcome = run(sys.executable, "-c", TWO_LAYOUTS, env=emulated(tmp_path, alone=True))
    assert outcome.stdout.splitlines()[-1:] == ["[(1, 0), (1, 0), (0, 0), (0, 0)]"], outcome.stderr


SAVED_WEIGHT = """
import torch
from recipes.backend.patches.megatron_fsdp.views import FollowWeights
from recipes.backend.patches.torch import keeps_gradient_hooks
class Square(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient * ctx.saved_tensors[0])
weight, seen = torch.ones((), requires_grad=True), []
weight.register_hook(seen.append)
with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
    Square.apply(weight).backward()
print(bool(seen), keeps_gradient_hooks())
layer = torch.nn.Linear(1, 1)
layer.weight.register_hook(seen.append)
FollowWeights().enter(layer)
"""


def test_keeps_gradient_hooks():
    """Where a user's hook would be dropped, it is refused."""
    oldest = run(SITE_PYTHON, "-c", SAVED_WEIGHT, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert oldest.stdout.split() == ["False", "False"] and "use torch 2.11 or later" in oldest.stderr
    pinned = run(sys.executable, "-c", SAVED_WEIGHT)
    assert (pinned.stdout.split(), pinned.status) == (["True", "True"], 0)


RECOMPUTED_MASK = """
import torch
from torch.utils.checkpoint import checkpoint
from recipes.backend.patches.torch import keep_masks_small

def attend(x, mask):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask).square()

def holds_a_matrix_of_scores():
    torch.compiler.reset()
    x = torch.randn(2, 8, 1024, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(2, 1, 1, 1024, dtype=torch.bool, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    torch.compile(lambda: checkpoint(attend, x, mask, use_reentrant=False), dynamic=False)().sum().backward()
    return torch.cuda.max_memory_allocated() > x.nbytes / 64 * 1024

print(holds_a_matrix_of_scores())
keep_masks_small()
print(holds_a_matrix_of_scores())
"""


def test_keep_masks_small(tmp_path):
    variables = emulated(tmp_path, gpu="a100") | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}
    outcome = run(sys.executable, "-c", RECOMPUTED_MASK, env=variables)
    assert outcome.stdout.split() == ["True", "False"], outcome.stderr


def in_the_oldest_torch(file):
    (path,) = SITE_PYTHON.parents[1].glob(f"lib/*/site-packages/torch/{file}")
    return path.read_text()


def test_scaled_mm():
    assert "def scaled_mm" not in in_the_oldest_torch("nn/functional.py")
    assert "def _scaled_mm" in in_the_oldest_torch("_C/_VariableFunctions.pyi")


def test_grouped_mm():
    assert "def grouped_mm" not in in_the_oldest_torch("nn/functional.py")
    assert "def _grouped_mm" in in_the_oldest_torch("_C/_VariableFunctions.pyi")


def test_allow_graphs():
    assert "recompile_limit" not in in_the_oldest_torch("compiler/config.py")
    assert "recompile_limit = 8" in in_the_oldest_torch("_dynamo/config.py")


@in_ranks()
def test_tensors_in():
    from importlib.util import find_spec

    assert find_spec("torch.utils._pytree") and not find_spec("torch.utils.pytree")


@in_ranks()
def test_redo_cheap_operations():
    import torch

    from recipes.backend.patches.torch import redo_cheap_operations

    def kept():
        sizes, weight = [], torch.ones(8, 8, requires_grad=True)
        torch.compiler.reset()
        mlp = torch.compile(lambda x: torch.sin(x @ weight) @ weight, backend="aot_eager_decomp_partition")
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda x: x):
            mlp(torch.ones(100, 8, requires_grad=True))
        return sizes.count(800)

    with redo_cheap_operations():
        assert kept() == 2
    assert kept() == 3


def test_flash_attention_of_samples():
    assert not list(SITE_PYTHON.parents[1].glob("lib/*/site-packages/torch/nn/attention/varlen.py"))


@in_ranks(2)
def test_unfinished_collectives():
    import torch
    from torch import distributed

    from recipes.backend.patches.flight_recorder import unfinished_collectives

    assert not [name for name in dir(distributed) if "dump" in name or "trace_json" in name]
    distributed.init_process_group("gloo")
    groups = distributed.new_group(group_desc="DATA"), distributed.new_group(timeout=timedelta(days=7))
    for group in groups if distributed.get_rank() == 0 else ():
        distributed.all_reduce(torch.ones(1), group=group, async_op=True)
    assert unfinished_collectives() == ["gloo:all_reduce number 1 of the group DATA"][distributed.get_rank() :]


@in_ranks(2)
def test_collectives_counted():
    from torch import distributed

    from recipes.backend.patches.flight_recorder import collectives_counted

    assert not [name for name in dir(distributed.ProcessGroup) if "status" in name]
    distributed.init_process_group("gloo")
    before = collectives_counted()
    distributed.barrier()
    assert collectives_counted() != before


@in_ranks()
def test_patient_groups():
    import torch
    from nemo.lightning import MegatronStrategy
    from torch import distributed

    from recipes.backend.patches.flight_recorder import patient_groups

    assert not [name for name in signature(MegatronStrategy).parameters if "timeout" in name]
    with patient_groups(7200):
        distributed.init_process_group("gloo")
    assert distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout == timedelta(hours=2)
