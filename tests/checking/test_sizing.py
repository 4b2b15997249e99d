"""The estimate's published figures, the device table, the batch sizer and the layout search."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchers.run_folder import RunFolder
from perf_scripts.sizing.fit import Reading, fit
from recipes import RecipeError, diffusion, llm
from tests.helpers import FULL_PRESETS, H100_BYTES, call, dry_run, recipe_of

MIB = 2**20
# (batch, MiB) on an H100, from milabench's config/scaling/H100.yaml. The readings of 1,823 MiB are impossible.
DIFFUSION = [(1, 1823), (1, 19285), (8, 1823), (8, 1823), (16, 1823), (16, 33909), (24, 43769), (32, 53575)]
DIFFUSION += [(32, 53980), (40, 63469), (48, 73777), (48, 73777), (48, 73777)]
DINO = [(1, 29019), (16, 52275), (24, 63599), (32, 78257), (40, 81403), (48, 81549)]
LINE = [(n, 1000 + 100 * n) for n in (2, 4, 8)]


@pytest.fixture
def scaling(tmp_path):
    def write(**series):
        lines = ["version: 2.0"]
        for name, readings in series.items():
            lines += [f"{name}:", "  observations:"]
            lines += [f"  - {{batch_size: {n}, cpu: 8, memory: {mib} MiB}}" for n, mib in readings]
        (tmp_path / "scaling.yaml").write_text("\n".join(lines))
        return tmp_path / "scaling.yaml"

    return write


def size(path, flags):
    return call("size", "--observations", path, *flags.split(), "--json")


def test_flops_are_nvidias_for_llama_3():
    """NVIDIA counted 57.91 GFLOP a token while it counted causal attention in full."""
    estimate = llm.pretrain_recipe("llama3-8b").estimate()
    assert estimate.flops_per_step / (128 * 8192) == pytest.approx(57.91e9, rel=1e-3)


def test_a_first_stage_holds_a_microbatch_for_every_stage():
    fixed = {"cp": 1, "seq_length": 2**16, "memory_check": False}

    def activations(**options):
        return llm.pretrain_recipe("llama3-8b", **fixed, **options).estimate().bytes.activations

    # 32 blocks of 65,536 tokens, each with 4.5 x 4,096 values around attention and the MLP, and 2 x 14,336 in the MLP.
    by_hand = 32 * 2**16 * (4.5 * 4096 + 2 * 14336) * 2
    assert activations(pp=4) == by_hand
    assert activations(pp=4, global_batch_size=2) == pytest.approx(by_hand / 4, rel=0.03)  # and the output layer's


def test_a_recomputed_block_takes_the_place_of_a_later_one_that_was_kept():
    def activations(layers):
        options = {"cp": 1, "seq_length": 2**16, "memory_check": False, "fsdp_double_buffer": True}
        return llm.pretrain_recipe("llama3-8b", **options, recompute_layers=layers).estimate().bytes.activations

    # Keeping the last block costs less than its whole size, since full recompute needs room for one anyway.
    inputs, block = 2**16 * 4096 * 2, 2**16 * (4.5 * 4096 + 2 * 14336) * 2
    assert activations(31) - activations(32) < inputs
    assert activations(29) - activations(30) == block - inputs


@pytest.mark.parametrize(
    ("model", "slot", "gathered"),
    [("llama3-70b", 128_256 * 8192, 0), ("llama3-8b", 218_112_000, (2 + 2 + 4) * 128_256 * 4096)],
)
def test_the_embeddings_and_the_output_layer_join_the_pool_where_they_are_near_a_blocks_size(model, slot, gathered):
    found = llm.pretrain_recipe(model, fsdp_double_buffer=True, tp=1, cp=1).estimate().bytes
    assert found.double_buffer == pytest.approx(2 * (2 + 4) * slot, rel=1e-4)
    assert found.gathered == pytest.approx(gathered, rel=1e-4)


def test_a_dry_run_draws_the_memory():
    shown = dry_run("flux --model flux-dev --fsdp-double-buffer").stderr
    (line,) = (line for line in shown.splitlines() if line.split()[:1] == ["optimizer"])
    # 11.9 billion parameters of 12 bytes on 8 GPUs; 40 characters are 85.5 GB.
    assert line.split() == ["optimizer", "17.9", "GB", "#" * 8 + "." * 32 + "|"]
    assert "hold 4.1 GB throughout" in shown and "pool 100% of the blocks' weights" in shown


def test_impossible_readings_are_named_and_left_out(scaling):
    outcome = size(scaling(diffusion=DIFFUSION, dino=DINO), "--name diffusion --capacity 24000MiB")
    assert outcome.json["batch_size"] in (5, 6, 7) and not outcome.json["extrapolated"]
    assert [(each["batch_size"], each["bytes"] / MIB) for each in outcome.json["left_out"]] == [
        reading for reading in DIFFUSION if reading[1] == 1823
    ]


@pytest.mark.parametrize("factor", [0.7, 0.9, 1.1, 1.25, 1.45])
@pytest.mark.parametrize("place", range(6))
def test_one_outlier_does_not_move_the_size(place, factor):
    """Batch 50 takes 60,000 by this line, and no reading of a smaller batch comes near that."""
    readings = [Reading(n, (10_000 + 1000 * n) * MIB) for n in (1, 2, 4, 8, 16, 24)]
    readings[place] = readings[place]._replace(bytes=readings[place].bytes * factor)
    assert fit(readings).largest_within(60_100 * MIB) == 50


def test_the_fit_errs_on_the_safe_side():
    noisy = [Reading(n, (10_000 + 1000 * n + 200 * (-1) ** n) * MIB) for n in range(1, 10)]
    assert all(fit(noisy).bytes_at(n) >= measured for n, measured in noisy)
    # Nothing shows that the jump at the largest batch is false, so that batch is not chosen for less memory.
    jump = [Reading(n, mib * MIB) for n, mib in [(1, 11_000), (2, 12_000), (4, 14_000), (8, 18_000), (16, 35_000)]]
    assert fit(jump).largest_within(30_000 * MIB) == 15
    assert fit([*jump, Reading(20, 30_000 * MIB)]).largest_within(30_100 * MIB) == 20


def test_capped_readings_are_left_out_and_extrapolation_is_said(scaling):
    outcome = size(scaling(dino=DINO), "--capacity 141GB")
    assert [each["batch_size"] for each in outcome.json["left_out"]] == [40, 48]
    assert 65 < outcome.json["batch_size"] < 72 and "extrapolated from 1 to 32" in outcome.stderr


@pytest.mark.parametrize(("flags", "expected"), [("", 27), ("--batch-multiple 6", 24), ("--power-of-two", 16)])
def test_the_size_is_rounded_down(scaling, flags, expected):
    assert size(scaling(a=LINE), f"--capacity 3,750MiB {flags}").json["batch_size"] == expected


@pytest.mark.parametrize(
    ("readings", "flags", "detail"),
    [
        (LINE[:2] * 3, "--capacity 9GB", "2 batch sizes"),
        ([(1, 900), (2, 800), (4, 700)], "--capacity 9GB", "do not grow"),
        ([(0, 900), *LINE], "--capacity 9GB", "reading 1: batch_size is '0'"),
        ([(1, "lots"), *LINE], "--capacity 9GB", "not a size"),
        (LINE, "--capacity 24000", "with its unit"),
        (LINE, "--capacity 1GB", "no batch"),
        (LINE, "--capacity 9GB --name b", "no series 'b'"),
        (LINE, "", "needs --observations and --capacity"),
    ],
)
def test_the_sizer_does_not_guess(scaling, readings, flags, detail):
    outcome = size(scaling(a=readings), flags)
    assert outcome.status == 2 and detail in outcome.stderr


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0, 1, 100, 101, 5000, 10**12])), max_size=9))
def test_any_readings_give_a_size_or_a_fault(tmp_path_factory, readings):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(str({"a": {"observations": [{"batch_size": n, "memory": f"{mib} MiB"} for n, mib in readings]}}))
    outcome = size(path, "--capacity 80GB")
    if outcome.status == 0:
        assert outcome.json["predicted_bytes"] <= 80e9
    else:
        assert outcome.status == 2 and outcome.rules


def test_auto_takes_the_largest_micro_batch_that_fits_and_keeps_the_global_batch():
    chosen = diffusion.pretrain_recipe("sdxl", micro_batch_size="auto", global_batch_size=8 * 24)
    chosen.check()
    larger = min(n for n in (1, 2, 3, 4, 6, 8, 12, 24) if n > chosen.batch.micro_batch_size)
    too_large = diffusion.pretrain_recipe("sdxl", micro_batch_size=larger, global_batch_size=8 * 24, memory_check=False)
    assert chosen.estimate().peak_bytes <= 0.9 * H100_BYTES < too_large.estimate().peak_bytes
    assert chosen.batch.global_batch_size == 8 * 24
    with pytest.raises(RecipeError, match="does not know the memory"):
        diffusion.pretrain_recipe("tiny", micro_batch_size="auto")


AUTO = "diffusion --model sdxl --global-batch-size 192 --micro-batch-size auto"


@pytest.mark.parametrize(("flags", "expected"), [("", 12), ("--power-of-two", 8), ("--batch-multiple 4 --name a", 12)])
def test_auto_prefers_observations(scaling, flags, expected):
    outcome = dry_run(f"{AUTO} --capacity 3000MiB {flags} --observations", scaling(a=LINE)).json
    assert outcome["plan"]["batch"] == {
        "micro_batch_size": expected,
        "global_batch_size": 192,
        "per_device_batch_size": None,
    }
    assert "3 measured peaks" in outcome["plan"]["origins"]["micro_batch_size"]


def test_auto_learns_from_earlier_runs_of_the_same_plan(tmp_path):
    def record(count, peak, **options):
        recipe = recipe_of("diffusion", "sdxl", micro_batch_size=count, **options)
        RunFolder.create(recipe, tmp_path).finish("succeeded", effective={"peak_bytes": peak})

    def micro_batch():
        return dry_run(f"{AUTO} --log-dir", tmp_path).json["plan"]["batch"]["micro_batch_size"]

    estimated = micro_batch()
    for count in (1, 2):
        record(count, (30 + 10 * count) * 10**9)
    record(3, 60 * 10**9, height=512)
    assert micro_batch() == estimated != 4
    record(4, 70 * 10**9)
    assert micro_batch() == 4


@pytest.mark.parametrize(
    ("line", "detail"),
    [
        ("flux --capacity 9GB", "would have no effect"),
        (f"{AUTO} --capacity 9GB", "a micro batch of 1 needs"),
        (f"{AUTO} --batch-multiple 5", "no micro batch with that rounding"),
    ],
)
def test_auto_is_refused_with_the_reason(line, detail):
    outcome = dry_run(line)
    assert outcome.rules == ["auto-batch"] and detail in outcome.stderr


@pytest.fixture
def own_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "megarecipes").mkdir()
    return (tmp_path / "megarecipes" / "devices.yaml").write_text


def test_users_extend_the_table_of_devices(own_devices):
    own_devices("L40: {Memory-GB: 48, tflops: 362, capability: 8.9, per_node: 4}\na100: {memory_gb: 40}")
    outcome = dry_run("llm --model llama3-8b --gpu l40 --precision fp8 --fp8-recipe ss")
    assert outcome.rules == ["fp8-gpu"]
    assert outcome.json["plan"]["hardware"] == {"gpu": "l40", "num_gpus": 8, "gpus_per_node": 4, "gpu_memory_gb": 48}
    assert dry_run("llm --model llama3-8b --gpu a100").json["plan"]["hardware"]["gpu_memory_gb"] == 40


def test_a_device_may_be_like_another(own_devices):
    own_devices("a40: {like: A10, memory_gb: 48, nvlink_gpus: 2}")
    line = "llm --model llama3-8b --gpu a40 --cp 1"
    assert dry_run(f"{line} --precision fp8").rules == ["fp8-gpu"]
    assert ["no-nvlink" in dry_run(f"{line} --tp {tp}").stderr for tp in (2, 4)] == [False, True]


def test_a_broken_device_is_named(own_devices):
    own_devices("a40: {memory: 48, tflops: fast}")
    outcome = dry_run("llm")
    assert outcome.rules == ["device"] * 3 and "devices.yaml, a40: memory_gb is missing" in outcome.stderr


def test_a_launch_on_another_makers_device_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="cannot run on gaudi3"):
        RunFolder.create(llm.pretrain_recipe("llama3-8b", gpu="gaudi3"), tmp_path)


def search(line):
    return call("search", *line.split(), "--json")


@pytest.mark.parametrize("model", [model for _, model in FULL_PRESETS])
def test_every_layout_that_is_listed_passes_the_checks(model):
    layouts = search(f"--model {model} --gpu h100 --num-gpus 1024 --top 12").json["layouts"]
    seconds = [layout["predicted_seconds"] for layout in layouts]
    assert seconds and seconds == sorted(seconds)
    for layout in layouts:
        outcome = call(*shlex.split(layout["command"])[1:], "--dry-run", "--json").json
        assert outcome["faults"] == [] and outcome["estimate"]["peak_bytes"] == layout["peak_bytes"] <= 0.9 * H100_BYTES


@pytest.mark.parametrize(
    ("line", "published"),
    [
        # FSDP is predicted to be faster. NVIDIA publishes no layout with it for these, so it is left out here.
        ("--model llama3-70b --num-gpus 64 --kernels te --no-fsdp", {"tp": 4, "pp": 4, "vp": 5, "cp": 2}),
        ("--model llama4-scout --num-gpus 256 --no-fsdp", {"tp": 4, "pp": 1, "cp": 1, "ep": 16}),
    ],
)
def test_nvidias_layouts_are_among_the_best(line, published):
    assert any(published.items() <= layout.items() for layout in search(f"{line} --top 3").json["layouts"])


def test_a_search_keeps_what_was_given():
    layouts = search("--model llama3-8b --num-gpus 16 --tp 2 --fsdp-double-buffer").json["layouts"]
    assert len(layouts) > 1
    assert all(each["tp"] == 2 and each["fsdp"] and "--fsdp-double-buffer" in each["command"] for each in layouts)


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("--model llama3-70b --num-gpus 8", "search"),
        ("--model llama3-8b --gpu h900", "gpu"),
        ("--model llama3-8b --num-gpus 12", "nodes"),
        ("--model llama3-8b --num-gpus 0", "value"),
        ("--model llama3-8b --ep 2", "unsupported-layout"),
        ("--model llama3-8b --data /no/such/file", "records"),
        ("--model llama3-8b --capacity 10GB", "auto-batch"),
        ("--model tiny", "model"),
    ],
)
def test_a_search_that_finds_nothing_says_why(line, rule):
    assert search(line).rules == [rule]


@settings(max_examples=40)
@given(
    st.sampled_from(FULL_PRESETS),
    st.dictionaries(
        st.sampled_from(["tp", "pp", "vp", "cp", "ep", "etp", "num-gpus", "global-batch-size", "micro-batch-size"]),
        st.sampled_from([1, 2, 3, 8, 64]),
        max_size=3,
    ),
)
def test_any_search_gives_layouts_or_a_fault(preset, sizes):
    outcome = search(f"--model {preset[1]} --top 1 " + " ".join(f"--{name} {n}" for name, n in sizes.items()))
    assert outcome.json.get("layouts") or (outcome.status == 2 and outcome.json["faults"])


def test_a_presets_recompute_gives_way_to_fp8():
    outcome = dry_run("vlm --model qwen25vl-7b --precision fp8").json
    assert outcome["faults"] == [] and outcome["plan"]["memory"]["recompute"] == "none"
