"""The tally that an architecture fills in as it describes its forward pass."""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil

from recipes.spec.features.parallelism import Parallelism

FP32 = 4


def loss_chunks(tokens: float) -> int:
    """Into how many chunks the loss cuts a microbatch's logits: at least four, of at most 1,024 tokens."""
    return max(ceil(tokens / 1024), 4)


@dataclass
class Work:
    """What one rank computes and keeps for backward, for one sample, in a group of weights or in one of its blocks."""

    layout: Parallelism
    width: int  # bytes of a value
    fused: bool  # whether GPU kernels run it. Those keep fewer intermediate results than torch does on a CPU.
    trained: bool
    backward: bool  # whether a gradient passes through
    lora_rank: int = 0
    separate: Container[str] = ()  # the targets of LoRA whose joined layers have an adapter for each part
    compiled: bool = False  # then backward computes again what is cheap, and less is kept
    gathers_keys: bool = True  # under CP. Transformer Engine passes them round a ring instead.
    frugal: bool = False  # then backward also makes the outputs of norms and activation functions again
    needs_last: bool = False  # whether backward needs a block's last product, for a norm or a trained gate after it

    forward_flops: float = 0
    flops: float = 0  # of forward and backward
    masked_flops: float = 0  # the part of `flops` that a causal kernel skips
    kept: Counter[str] = field(default_factory=Counter)  # bytes, by the recomputable module that keeps them, or ""
    remade: float = 0  # bytes that a frugal block holds only while it is recomputed whole
    products: float = 0  # bytes of their outputs, which --recompute cheap keeps
    attended: float = 0  # bytes of attention's output, which only --recompute full does not keep
    attention_flops: float = 0  # its part of `forward_flops`
    last_flops: float = 0  # those of its last product
    logits: tuple[float, float] = (0, 0)  # tokens, and words of the vocabulary
    stream: float = 0  # values that enter a block, which is all that full recompute keeps
    keys: float = 0  # values of keys and values that context parallel ranks exchange
    widest: tuple[float, float] = (0, 0)  # the values in and out of its widest linear layer, and that one's weights
    experts_per_token: int = 1
    stacked: float = 0  # the weights of experts that its group does not count as such
    _module: str = ""

    def linear(
        self,
        tokens: float,
        inputs: float,
        outputs: float,
        *,
        keeps: float | None = None,
        on_data: bool = False,
        adapters: int = 1,
    ) -> None:
        """Count a linear layer.

        It saves `keeps` values for its weight's gradient, by default its input. A layer `on_data` computes no gradient
        for its input.
        """
        forward, rank = 2 * tokens * inputs * outputs, self.lora_rank * adapters
        self.forward_flops, self.last_flops = self.forward_flops + forward, forward
        self.flops += forward
        self.products += tokens * (outputs + rank) * self.width
        if self.trained:  # the weight's gradient
            self.flops += forward
        if self.backward and not on_data:  # the input's
            self.flops += forward
            self.widest = max(self.widest, (tokens * (inputs + outputs), inputs * outputs))
        self.flops += 2 * tokens * rank * (inputs * (2 if on_data else 3) + outputs * 3)
        if self.trained or rank:
            self.keep((tokens * inputs if keeps is None else keeps) + tokens * rank)

    def attention(self, queries: float, keys: float, size: float, causal: bool = False) -> None:
        """Count attention's two products, for heads that are `size` wide together."""
        forward = 4 * queries * keys * size
        total = forward * (3 if self.backward else 1)
        self.forward_flops += forward / 2 if causal else forward
        self.attention_flops += forward / 2 if causal else forward
        self.attended += queries * size * self.width
        self.flops += total
        if causal:
            self.masked_flops += total / 2

    def keep(self, values: float, fp32: bool = False) -> None:
        if self.backward:
            self.kept[self._module] += round(values * (FP32 if fp32 else self.width))

    def cheap(self, values: float) -> float:
        """What is kept of a norm's or an activation function's output."""
        self.remade += values * self.width * (self.frugal and bool(self.trained or self.lora_rank))
        return 0 if self.frugal else values

    def rms_norm(self, values: float) -> None:
        if self.fused:
            self.keep(values)
        else:
            self.keep(values * (2 if self.trained else 1), fp32=True)

    @contextmanager
    def inside(self, module: str, inputs: float = 0) -> Iterator[None]:
        """Count what is saved in this context as `module`'s.

        Selective recompute drops that, and keeps `inputs` values.
        """
        self._module = module
        yield
        self.keep(-inputs)
        self._module = ""
        self.keep(inputs)
