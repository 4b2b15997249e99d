"""The states of a rank's random generators, as a checkpoint holds them."""

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from recipes.backend.weights.files import StoredShards
from recipes.backend.weights.shards import RANDOM, Shard


def random_shards(rank: int) -> list[Shard]:
    return [Shard.whole(f"{rank}.{name}", state) for name, state in _states().items()]


def restore_random_states(stored: StoredShards, rank: int) -> None:
    states = {name: stored.whole(RANDOM, f"{rank}.{name}") for name in _states()}
    (torch.cuda.set_rng_state if torch.cuda.is_available() else torch.set_rng_state)(states.pop("device"))
    tracker = get_cuda_rng_tracker()
    tracker.set_states(tracker.get_states() | states)


def _states() -> dict[str, torch.Tensor]:
    """Generators that the tracker holds for CUDA graphs are left out."""
    tracked = {name: state for name, state in get_cuda_rng_tracker().get_states().items() if torch.is_tensor(state)}
    return {"device": torch.cuda.get_rng_state(), **tracked}
