"""The emulated GPU itself. Each test is a program that runs on it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from launchers.machine import local_gpus
from tests.gpu.runs import emulated
from tests.helpers import run

PRELUDE = "import os, pytest, torch\nfrom torch import distributed as d\n"


def passes(variables, program):
    outcome = run(sys.executable, "-c", PRELUDE + program, env=variables)
    assert outcome.status == 0, outcome.stderr


@pytest.mark.parametrize(("gpu", "capability"), [("a100", (8, 0)), ("rtx-4090", (8, 9)), ("gb300", (10, 3))])
def test_the_command_gives_the_card_that_is_named(gpu, capability):
    program = f"""
import torch
assert (torch.cuda.device_count(), torch.cuda.get_device_capability()) == (3, {capability})
assert torch.ones(4, device="cuda").cumsum(0)[-1] == 4  # CUB chooses its kernel by the capability
"""
    command = [sys.executable, "-m", "launchers.emulator", "--gpu", gpu, "--num-gpus", 3, sys.executable, "-c", program]
    outcome = run(*command)
    assert outcome.status == 0, outcome.stderr


def test_a_launch_detects_its_cards(tmp_path, monkeypatch):
    for name, value in emulated(tmp_path, "l40s", 4, memory_gb=40).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [(gpu.kind, gpu.memory_gb) for gpu in local_gpus()] == [("l40s", 40)] * 4


def test_it_refuses_what_a_gpu_would_and_counts_the_rest(tmp_path):
    program = """
from launchers.emulator.inside.counters import counters
held = torch.empty(20 * 10**9, dtype=torch.uint8, device="cuda")
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(3 * 10**9, dtype=torch.uint8, device="cuda")  # 24 GB, less the 2 that are taken
x = torch.ones(600, 600, device="cuda")
before = counters()
assert (x @ x).sum().item() == 0  # it has no values
counts = counters() - before
assert counts.keys() == {"products", "launches", "copies", "waits"} and counts["waits"] == 1
assert torch.arange(10_000, device="cuda").sum().item() == 49_995_000  # but counts are true
assert x.topk(1).indices.flatten().bincount().tolist() == [1] * 600
with pytest.raises(RuntimeError, match="same device"):
    x + x.cpu()
if os.fork() == 0:
    with pytest.raises(RuntimeError):
        torch.ones(1, device="cuda")
    os._exit(0)
assert os.wait()[1] == 0
with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
    x.sum().item()
"""
    passes(emulated(tmp_path, memory_gb=24, taken_bytes=2 * 10**9), program)


def test_with_values_it_computes_as_the_cpu_does(tmp_path):
    program = """
from torch.nn.attention import SDPBackend as B, sdpa_kernel
attend = torch.nn.functional.scaled_dot_product_attention
inputs = [torch.randn(2, 4, 24, 64).bfloat16() for _ in range(3)]
def both(device):
    own = [each.to(device).float().requires_grad_() for each in inputs]
    output = attend(*(each.to(torch.bfloat16 if device == "cuda" else None) for each in own), is_causal=True)
    output.float().square().sum().backward()
    return [each.cpu().float() for each in (output, *(each.grad for each in own))]
for kernel in (B.FLASH_ATTENTION, B.CUDNN_ATTENTION, B.EFFICIENT_ATTENTION):
    with sdpa_kernel(kernel):
        found = both("cuda")
    torch.testing.assert_close(found, both("cpu"), atol=0.05, rtol=0.05)
assert (torch.tensor([2j]).cuda().conj() * 2).tolist() == [-4j]
x = torch.ones(8, device="cuda")
x.untyped_storage().resize_(0)
with pytest.raises(RuntimeError, match="illegal memory access"):
    x + 1
"""
    passes(emulated(tmp_path, values=True), program)


def test_ranks_exchange_values_and_fail_where_they_disagree(tmp_path):
    program = f"""
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
d.init_process_group("nccl", "file://{tmp_path}/store", rank=rank, world_size=2)
own = torch.tensor([1.0, 2.0], device="cuda") * (10 if rank else 1)
d.reduce_scatter_tensor(part := own.new_empty(1), own)
d.all_gather_into_tensor(whole := own.new_empty(2), part)
assert whole.tolist() == [11, 22]
with pytest.raises(d.DistBackendError, match="this rank is in AllReduce of"):
    d.all_reduce(own[: rank + 1])
os._exit(0)
"""
    variables = emulated(tmp_path)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda rank: passes(variables | {"RANK": rank}, program), "01"))


def test_one_process_can_be_any_rank_of_512(tmp_path):
    program = """
d.init_process_group("nccl")
assert (d.get_rank(), d.get_world_size()) == (300, 512)
d.all_reduce(count := torch.ones(1, device="cuda"))
d.all_gather_into_tensor(node := count.new_empty(8), count, group=d.new_group(range(296, 304)))
d.recv(count, 299)
d.barrier(d.new_group(backend="gloo"))
assert node.tolist() == [512] * 8
os._exit(0)
"""
    passes(emulated(tmp_path, alone=True) | {"RANK": "300", "WORLD_SIZE": "512"}, program)


def test_the_work_of_a_step_is_logged_and_packed_samples_attend_in_one_call(tmp_path):
    program = f"""
from pathlib import Path
from launchers.emulator.inside.work import logged
from recipes.backend.kernels.packed import attend_packed
lengths = [5, 1, 10]
positions = torch.cat([torch.arange(count) for count in lengths])[None]
on_host = [torch.randn(16, 1, heads, 8).bfloat16().float().requires_grad_() for heads in (4, 2, 2)]
on_gpu = [each.detach().to("cuda", torch.bfloat16).requires_grad_() for each in on_host]
matrix = torch.ones(30, 20, dtype=torch.bfloat16, device="cuda")
with logged(Path("{tmp_path}/step.log")):
    matrix @ matrix.T
    ours = attend_packed(*on_gpu, positions, 0, None)
    ours.square().sum().backward()
samples = zip(*(each.permute(1, 2, 0, 3).split(lengths, dim=2) for each in on_host))
alone = [torch.nn.functional.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in samples]
wanted = torch.cat(alone, dim=2).permute(2, 0, 1, 3).flatten(2)
wanted.square().sum().backward()
for found, true in [(ours, wanted), *((each.grad, other.grad) for each, other in zip(on_gpu, on_host))]:
    torch.testing.assert_close(found.cpu().float(), true, atol=0.1, rtol=0.02)
"""
    passes(emulated(tmp_path, values=True), program)
    lines = [line.split() for line in (tmp_path / "step.log").read_text().splitlines()]
    product, *attention = ([*map(int, words[4:6])] for words in lines if words[3:4] in (["bf16"], ["flash"]))
    scores = 4 * (13 + 1 + 50)  # of four heads, without those that are masked
    assert product == [2 * 30 * 20 * 30, 2 * (600 + 600 + 900)]
    assert [flops for flops, _ in attention] == [2 * 2 * scores * 8, 2 * 5 * scores * 8]
