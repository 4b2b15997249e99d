"""Ranks on a mixture of sources, and on the index in their run's folder."""

import pytest

from launchers import RunFolder
from tests.helpers import recipe_of
from tests.inputs import chat, write_lines
from tests.ranks import on_ranks, train_in, trained_in


def train_without_building(path):
    from recipes.datasets.index import store

    store.use_run_folder(path)
    store._built = store._from_cache = None
    return train_in(path, RunFolder(path).recipe())


def test_a_mixture_has_its_shares_and_resumes_in_order_on_other_ranks_which_only_map_the_index(tmp_path):
    short = write_lines(tmp_path / "short.jsonl", [chat("q", letter) for letter in "abcde"])
    long = write_lines(tmp_path / "long.jsonl", [chat("q", letter * 21) for letter in "xyz"])
    options = {"data": f"{short}=1,{long}=3", "max_steps": 4, "global_batch_size": 4, "val_fraction": 0.3}
    whole = trained_in(tmp_path / "whole", recipe_of("llm", num_gpus=1, **options))
    assert {step["tokens"] for step in whole.steps} == {25 + 3 * 45}  # each chat has 24 tokens beside its answer
    trained_in(tmp_path / "half", recipe_of("llm", num_gpus=1, stop_after=2, **options))
    resumed = recipe_of("llm", num_gpus=2, pp=2, resume=tmp_path / "half", **options)
    rest = on_ranks(2, train_without_building, RunFolder.create(resumed, tmp_path / "runs").path)[0]
    assert rest.losses == pytest.approx(whole.losses[2:], rel=1e-4)


def samples_without_building(path):
    from recipes.backend.models.base import make_model
    from recipes.datasets.index import store

    store.use_run_folder(path)
    store._built = store._from_cache = None
    return len(make_model(RunFolder(path).recipe()).samples())


def test_plain_text_is_tokenized_before_the_launch(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "a" * 99}] * 5)
    folder = RunFolder.create(recipe_of("llm", data=path, seq_length=128, num_gpus=1), tmp_path / "runs")
    assert on_ranks(1, samples_without_building, folder.path) == [4]
