"""The adaptation to CPU ranks."""

from unittest import mock

import pytest

from tests.helpers import recipe_of
from tests.upstream.helpers import in_ranks, train

NO_GPU = "NVIDIA|CUDA|cuda|GPU"


def fails_without(patch, match, *twin, **options):
    patch.undo()
    with pytest.raises(Exception, match=match):
        train(*twin, **options)


@in_ranks()
def test_idle_cuda():
    from recipes.backend.patches.cpu.torch import idle_cuda

    fails_without(idle_cuda, NO_GPU, "llm")


@in_ranks()
def test_tensors_stay_on_cpu():
    from recipes.backend.patches.cpu.torch import tensors_stay_on_cpu

    fails_without(tensors_stay_on_cpu, NO_GPU, "llm")


@in_ranks()
def test_cuda_type_names():
    from recipes.backend.patches.cpu.torch import cuda_type_names

    fails_without(cuda_type_names, "torch.cuda.FloatTensor", "llm")


@in_ranks()
def test_one_gloo_thread():
    """The race is too rare to show, so this holds the build in which it was read."""
    import torch

    assert torch.distributed.ProcessGroupGloo._Options()._threads == 2
    assert torch.__version__.startswith("2.14."), "see whether ProcessGroupGloo::runLoop still writes without a lock"


@in_ranks(2)
def test_unequal_pieces():
    import torch

    from recipes.backend.patches.cpu.torch import unequal_pieces

    unequal_pieces.undo()
    torch.distributed.init_process_group("gloo")
    pieces = [torch.zeros(1), torch.zeros(2)]
    with pytest.raises(RuntimeError, match="invalid tensor size"):
        torch.distributed.all_gather(pieces, pieces[torch.distributed.get_rank()].clone())


@in_ranks()
def test_cpu_random_state():
    import torch
    from megatron.core.tensor_parallel import random

    from recipes.backend.patches.cpu.megatron import cpu_random_state

    cpu_random_state.undo()
    state = torch.get_rng_state()
    torch.rand(1)
    random._set_cuda_rng_state(state)
    assert not torch.get_rng_state().equal(state)


@in_ranks()
def test_cpu_device_mesh():
    from recipes.backend.patches.cpu.megatron import cpu_device_mesh

    cpu_device_mesh.undo()
    model, data, trainer, _ = recipe_of("llm", num_gpus=1, max_steps=1, fsdp=True).build()
    trainer.fit(model, data)
    assert {weight.device_mesh.device_type for weight in trainer.optimizers[0].param_groups[0]["params"]} == {"cuda"}


@in_ranks()
def test_split_sizes_as_numpy():
    import torch
    from megatron.core.transformer.moe import token_dispatcher

    from recipes.backend.patches.cpu.megatron import split_sizes_as_numpy

    split_sizes_as_numpy.undo()
    assert torch.is_tensor(token_dispatcher.maybe_move_tensor_to_cpu(torch.ones(2), as_numpy=True))


@in_ranks(2)
def test_sends_keep_their_memory():
    import weakref

    import torch
    from megatron.core.pipeline_parallel.schedules import deallocate_output_tensor

    torch.distributed.init_process_group("gloo")
    sent = torch.ones(1000)
    if torch.distributed.get_rank() == 0:
        send, memory = torch.distributed.isend(sent, 1), weakref.ref(sent.untyped_storage())
        kept = sent.detach()  # so that the test itself reads no freed memory
        deallocate_output_tensor(sent, True)
        assert torch._C._storage_Use_Count(memory()._cdata) == 2  # `kept`, and the Python object
        torch.distributed.barrier()
        send.wait()
        del kept
    else:
        torch.distributed.barrier()
        torch.distributed.recv(sent, 0)


@in_ranks()
def test_unregistered_user_buffers():
    from megatron.core import nccl_allocator

    from recipes.backend.patches.cpu.megatron import unregistered_user_buffers
    from recipes.backend.patches.nccl import allocator_without_headers

    unregistered_user_buffers.undo()
    allocator_without_headers.undo()
    with mock.patch("torch.utils.cpp_extension.load_inline") as build, mock.patch("os.makedirs"):
        nccl_allocator.init()
    assert build.call_args.kwargs["with_cuda"]
