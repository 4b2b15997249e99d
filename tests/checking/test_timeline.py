"""The model of a step's time, against arithmetic by hand."""

from dataclasses import replace

import pytest

from launchers.emulator.timeline import ATTENTION, OTHER, PRODUCTS, Work, replay
from recipes.spec.devices import BUILT_IN

# At the model's shares of these rates, a second does 1e12 FLOPs of products, moves 1e9 bytes, or sends 1e9 in a node.
CARD = replace(BUILT_IN["h100"], tflops=1 / 0.7, memory_gb_s=1 / 0.85, link_gb_s=1 / 0.8, network_gb_s=0.1 / 0.8)
TERA, GIGA = 10**12, 10**9
PRODUCT = f"kernel 0 mm bf16 {TERA} 1000 1"
GATHER = f"collective 7 AllGather {GIGA} c 4 0 -1"


@pytest.fixture
def modelled(tmp_path):
    def of(*lines, ranks="0 1 2 3"):
        (tmp_path / "log").write_text("\n".join([*lines, f"group c {ranks}"]))
        return replay(tmp_path / "log", CARD)

    return of


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_bytes(modelled):
    work = modelled(PRODUCT, f"kernel 0 mm bf16 {TERA} {3 * GIGA} 1", f"kernel 0 add other 0 {GIGA} 2")
    assert work.seconds == pytest.approx({PRODUCTS: 4, OTHER: 1})
    assert (work.flops, work.bytes_moved, work.launches) == (2 * TERA, 4 * GIGA + 1000, 4)
    assert modelled(f"kernel 0 a cudnn {TERA} 0 1").seconds == pytest.approx({ATTENTION: 0.7 / 0.55})


def test_only_the_part_of_a_collective_that_no_kernel_hides_counts(modelled):
    done = ["record 7 e", "wait 0 e"]
    hidden, awaited = modelled(GATHER, PRODUCT, *done), modelled(GATHER, *done, PRODUCT)
    assert hidden.seconds == pytest.approx({PRODUCTS: 1, "AllGather": 2}, rel=1e-4)
    assert awaited.seconds == pytest.approx({PRODUCTS: 1, "AllGather": 3}, rel=1e-4)
    assert hidden.sent == {"AllGather": 3 * GIGA}


def test_a_ring_across_nodes_has_the_network_cards_of_its_ranks_in_one(modelled):
    assert modelled(GATHER, ranks="0 1 8 9").modelled_seconds == pytest.approx(3 / 0.2, rel=1e-4)


def test_a_step_of_many_micro_batches_follows_from_two_short_ones():
    two, one = Work(flops=21, seconds={OTHER: 5}), Work(flops=11, seconds={OTHER: 3})
    assert (two.beyond(one, 8).flops, two.beyond(one, 8).modelled_seconds) == (101, 21)


@pytest.mark.parametrize(("gpu", "measured_gb_s"), [("a100", 25), ("h100", 52.8)])
def test_a_copy_to_the_host_takes_as_long_as_users_have_measured(tmp_path, gpu, measured_gb_s):
    """In issues 53 and 24 of NVIDIA's nvbandwidth."""
    (tmp_path / "log").write_text(f"kernel 7 copy_ transfer 0 {GIGA} 1")
    assert replay(tmp_path / "log", BUILT_IN[gpu]).modelled_seconds == pytest.approx(1 / measured_gb_s, rel=0.05)
