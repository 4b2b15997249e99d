"""The likeliest reply of the language model that is training, in any layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import lcm, prod
from pathlib import Path
from typing import Any

from megatron.core import parallel_state
from torch.nn.attention import SDPBackend, sdpa_kernel

from recipes.backend.data.module import collate
from recipes.backend.data.prompts import prompted
from recipes.backend.data.text import Picture, sample_of
from recipes.backend.forward_only import masked_mean, round_of
from recipes.backend.hf.base import Request
from recipes.backend.kernels.loss import ChunkedLoss
from recipes.datasets.images import open_rgb
from recipes.models.transformer import length_factors
from recipes.spec.features.recording import REPLY_TOKENS

ROUND_LENGTH = 64  # so that a reply has few shapes: on a GPU, each new one may compile a kernel


def reply(chunks: list[Any], request: Request) -> str:
    model = chunks[0]
    picture = model.picture(open_rgb(Path(request.image))) if request.image else Picture()
    asked, ends = prompted(model.plan, model.vocabulary, request.prompt, picture.tokens)
    said: list[int] = []
    # cuDNN would plan its attention anew for each length.
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with _choosing(chunks), model.caching_keys(), sdpa_kernel(kernels):
        for _ in range(request.steps or REPLY_TOKENS):
            new = (said[-1:], Picture()) if model.past else (asked + said, picture)
            if (token := _next_token(chunks, *new)) in ends:
                break
            said.append(token)
    return model.vocabulary.tokenizer.decode(said, skip_special_tokens=True)


@contextmanager
def _choosing(chunks: list[Any]) -> Iterator[None]:
    """In here, the model returns the likeliest token at each place, and not its loss."""
    losses = {head: head.own_loss for chunk in chunks for head in chunk.modules() if isinstance(head, ChunkedLoss)}
    for head in losses:
        head.own_loss = lambda logits, _: logits.argmax(dim=2).float()
    yield
    for head, loss in losses.items():
        head.own_loss = loss


def _next_token(chunks: list[Any], tokens: list[int], picture: Picture) -> int:
    """A mask on the last place alone brings its token to all ranks, wherever the layout has put it."""
    plan = chunks[0].plan
    multiple = lcm(ROUND_LENGTH, prod(length_factors(plan).values())) if chunks[0].past is None else 1
    length = -(-len(tokens) // multiple) * multiple
    sample = sample_of([*tokens, 0], [False] * len(tokens) + [True]) | picture.fields | {"lengths": (len(tokens),)}
    counts = parallel_state.get_data_parallel_rank() == 0  # the other replicas only take part in collectives
    turns = round_of(plan.parallelism)
    return round(masked_mean(chunks, lambda _: (collate([sample], lambda _: length), counts), turns, length))
