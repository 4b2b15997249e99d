"""What a GPU needs of a step: it never waits for the device, and it mixes no devices."""

import traceback
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest

from tests.helpers import ROOT, TWINS, recipe_of
from tests.ranks import on_ranks
from tests.training.probes import probed
from tests.training.test_layouts import FLUX, LANGUAGE, cases

# The size of each one's result depends on the values, or it is a value.
READING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal", "bincount"}
# These read tensors that are on the host in a GPU's run too.
OF_THE_HOST = ("callbacks/steps.py", "tensor_parallel/random.py", "callbacks/checkpointer.py")


def host_reads(model, trainer):
    """Where the training thread reads a tensor's values, from the second step on."""
    import threading

    import torch
    from lightning.pytorch.callbacks import LambdaCallback
    from torch.utils._python_dispatch import TorchDispatchMode

    places, watching, thread = set(), ExitStack(), threading.current_thread()

    def note():
        frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
        frame = next(frame for frame in reversed(frames) if not frame.filename.startswith(str(ROOT / "tests")))
        if threading.current_thread() is thread and not frame.filename.endswith(OF_THE_HOST):
            places.add(f"{frame.filename.rpartition('site-packages/')[2]}: {frame.line}")

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            name = function.overloadpacket.__name__
            is_masked = name in ("index", "index_put_") and any(
                i is not None and i.dtype == torch.bool for i in args[1]
            )
            is_fill = name == "index_put_" and args[2].ndim == 0  # torch makes that a masked_fill
            if name in READING or (is_masked and not is_fill):
                note()
            return function(*args, **kwargs or {})

    def noting(method):
        return lambda *args, **kwargs: (note(), method(*args, **kwargs))[1]

    def start(*_):
        if trainer.global_step:
            watching.enter_context(Watch())
            for name in ("tolist", "numpy"):
                watching.enter_context(mock.patch.object(torch.Tensor, name, noting(getattr(torch.Tensor, name))))
            watching.enter_context(mock.patch("torch.cuda.synchronize", note))

    from recipes.backend.callbacks.steps import StepRecorder

    recorder = StepRecorder(lambda step: None)
    recorder.on_train_start(trainer, model)
    trainer.callbacks.append(LambdaCallback(on_train_batch_start=start, on_train_batch_end=lambda *_: watching.close()))
    return lambda: sorted(places)


@pytest.mark.parametrize(
    ("family", "model", "layout"),
    cases(
        [
            (TWINS, {"num_gpus": 1}),
            ([FLUX], {"fsdp_double_buffer": True, "finetune": "lora"}),
            ([LANGUAGE[1]], {"tp": 2, "cp": 2}),
            ([LANGUAGE[3]], {"pp": 2}),
        ]
    ),
)
def test_no_step_reads_a_value_on_the_host(real_data, family, model, layout):
    recipe = recipe_of(family, model, data=real_data(family, model), max_steps=2, global_batch_size=2, **layout)
    assert probed(recipe, host_reads) == []


def test_experts_on_several_ranks_read_how_many_tokens_to_send():
    places = probed(recipe_of("llama4", ep=2, max_steps=2, global_batch_size=2), host_reads)
    assert places and {place.partition(":")[0].rpartition("/")[2] for place in places} <= {
        "megatron.py",
        "moe_utils.py",
    }


def gradients_of(loss):
    """A backward pass, node by node. torch's own engine asks the driver for the device, even for a fake one."""
    from graphlib import TopologicalSorter

    import torch

    users, unseen = {loss.grad_fn: set()}, [loss.grad_fn]
    while unseen:
        node = unseen.pop()
        for below, _ in node.next_functions:
            if below is not None:
                unseen += [] if below in users else [below]
                users.setdefault(below, set()).add(node)
    arrived, found = {loss.grad_fn: {0: torch.ones_like(loss)}}, {}
    with torch.no_grad():
        for node in TopologicalSorter(users).static_order():
            given = [arrived.get(node, {}).get(index) for index in range(len(node._input_metadata))]
            if hasattr(node, "variable"):
                found[node.variable] = given[0]
                continue
            results = node.apply(*given) if hasattr(node, "apply") else node(*given)
            results = results if isinstance(results, tuple) else (results,)
            if hasattr(node, "apply"):  # a function of Python's answers for its other arguments too
                results = [each for each, is_wanted in zip(results, node.needs_input_grad, strict=False) if is_wanted]
            edges = [edge for edge in node.next_functions if edge[0] is not None or not hasattr(node, "apply")]
            for (below, index), result in zip(edges, results, strict=True):
                if below is not None and result is not None:
                    wanted = below._input_metadata[index]
                    result = result.sum_to_size(wanted.shape).to(wanted.dtype)
                    arrived.setdefault(below, {})[index] = result + arrived.get(below, {}).get(index, 0)
    return found


def on_fake_cuda(recipe):
    """Where the weights and gradients are after a microbatch. Fake tensors refuse to mix devices, or to be read."""
    import torch
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from torch._subclasses.fake_tensor import FakeTensorMode

    from recipes.backend.data.module import collate
    from recipes.backend.data.prefetch import to_device
    from recipes.backend.models import base, language
    from recipes.backend.patches.cpu.torch import tensors_stay_on_cpu
    from recipes.backend.strategy import dtype_of

    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    model = base.make_model(recipe)
    batch = collate([model.samples()[index] | model.noise(index) for index in range(2)])
    tensors_stay_on_cpu.undo()
    with (
        FakeTensorMode(allow_non_fake_inputs=True) as mode,
        # A GPU's generators, and pinned memory, cannot be had without one.
        mock.patch.object(CudaRNGStatesTracker, "fork", lambda *args: nullcontext()),
        mock.patch.object(base, "seeded", lambda *args: nullcontext()),
        mock.patch.object(language, "generator_for", lambda *args, **kwargs: None),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
    ):
        torch.set_default_dtype(dtype_of(recipe))
        model.configure_model()
        torch.set_default_dtype(torch.float32)
        batch = {name: mode.from_tensor(value) if torch.is_tensor(value) else value for name, value in batch.items()}
        gradients = gradients_of(model.forward_step(to_device(batch)).sum())
    weights = [weight for weight in model.module.parameters() if weight.requires_grad]
    return {weight.device.type for weight in weights}, {gradients[weight].device.type for weight in weights}


@pytest.mark.parametrize(("family", "model"), TWINS)
def test_a_step_on_fake_cuda_tensors_mixes_no_devices(family, model):
    recipe = recipe_of(family, model, num_gpus=1, precision="bf16" if family == "llama4" else "fp32")
    assert on_ranks(1, on_fake_cuda, recipe) == [({"cuda"}, {"cuda"})]
