"""How the CPU computes what a CUDA operator would."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
ATTENTION = ["_flash_attention_forward", "_flash_attention_backward"] + [
    f"_scaled_dot_product_{kernel}_attention{end}" for kernel in ("cudnn", "efficient") for end in ("", "_backward")
]


def computed(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operator's results, from tensors of the host. A random one draws from the state of CUDA's generator."""
    kwargs = {name: torch.device("cpu") if name == "device" else value for name, value in kwargs.items()}
    if operator.name() in REWRITTEN:
        return REWRITTEN[operator.name()](*args, **kwargs)
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return operator(*args, **kwargs)
    source = kwargs.get("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
    seed = zlib.crc32(source.get_state().numpy().tobytes())
    if any(each.name == "generator" and each.kwarg_only for each in operator._schema.arguments):
        return operator(*args, **kwargs | {"generator": torch.Generator().manual_seed(seed)})
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return operator(*args, **kwargs)


def _wide(*tensors: Tensor | None) -> list[Any]:
    return [each if each is None else each.float() for each in tensors]


class _Attention:
    """Attention over [batch, head, token, channel], with its matrix of scores.

    FlashAttention aligns a causal mask with the last key, and the other kernels align it with the first.
    """

    def __init__(
        self, inputs: Sequence[Tensor], bias: Tensor | None, is_causal: bool, scale: float | None, is_flash: bool
    ) -> None:
        self.query, key, value = _wide(*inputs)
        self.groups, self.scale = key.shape[1], self.query.shape[-1] ** -0.5 if scale is None else scale
        self.key, self.value = (each.repeat_interleave(self.query.shape[1] // self.groups, 1) for each in (key, value))
        scores = self.query @ self.key.mT * self.scale + (0 if bias is None else bias)
        if is_causal:
            queries, keys = scores.shape[-2:]
            is_seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if is_flash else 0)
            scores = scores.masked_fill(~is_seen, -torch.inf)
        self.weights = scores.softmax(-1).nan_to_num()

    def output(self) -> Tensor:
        return self.weights @ self.value

    def gradients(self, gradient: Tensor) -> list[Tensor]:
        of_weights = gradient.float() @ self.value.mT
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True)) * self.scale
        of_keys_and_values = of_scores.mT @ self.query, self.weights.mT @ gradient.float()
        return [of_scores @ self.key, *(each.unflatten(1, (self.groups, -1)).sum(2) for each in of_keys_and_values)]


def _attention(name: str) -> Callable:
    """One of CUDA's kernels of attention, or its backward pass."""
    names = [each.name for each in getattr(aten, name).default._schema.arguments]
    is_flash = name.startswith("_flash")  # which takes [batch, token, head, channel]

    def attend(given: dict[str, Any], *inputs: Tensor) -> list[Tensor]:
        inputs = tuple(each.transpose(1, 2) for each in inputs) if is_flash else inputs
        settings = given.get("attn_bias"), given.get("is_causal", False), given.get("scale"), is_flash
        attention = _Attention(inputs[:3], *settings)
        results = attention.gradients(inputs[3]) if inputs[3:] else [attention.output()]
        return [each.transpose(1, 2) for each in results] if is_flash else results

    def run(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        inputs = [given[name] for name in ("query", "key", "value")] + ([args[0]] if "backward" in name else [])
        if inputs[0].ndim == 4:
            return attend(given, *inputs)
        # Samples of any lengths, one after another.
        samples = zip(*(each[None].split(given["cum_seq_q"].diff().tolist(), 1) for each in inputs), strict=True)
        return [torch.cat(parts, 1)[0] for parts in zip(*(attend(given, *each) for each in samples), strict=True)]

    return run


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    mean = x.float().square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    inverse = (mean + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return x * inverse * (1 if weight is None else weight), inverse


def _rms_norm_backward(
    gradient: Tensor, x: Tensor, shape: Sequence[int], inverse: Tensor, weight: Tensor | None, wanted: Any
) -> tuple[Tensor, Tensor]:
    normed, inner = x * inverse, gradient.float() * (1 if weight is None else weight)
    of_x = inverse * (inner - normed * (inner * normed).mean(tuple(range(-len(shape), 0)), keepdim=True))
    return of_x, (gradient * normed).reshape(-1, *shape).sum(0)


def _layer_norm_backward(gradient: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    return aten.native_layer_norm_backward(*_wide(gradient, x), shape, *_wide(*rest[:4]), rest[4])


def _convolution(x: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, groups: int, *_: Any) -> Tensor:
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)


# Operators that the CPU lacks, or has for other types. Each gives its first results, in any type.
REWRITTEN: dict[str, Callable] = {
    **{f"aten::{name}": _attention(name) for name in ATTENTION},
    "aten::cudnn_convolution": _convolution,
    "aten::_fused_rms_norm": _rms_norm,
    "aten::_fused_rms_norm_backward": _rms_norm_backward,
    "aten::native_layer_norm": lambda x, shape, w, b, eps: aten.native_layer_norm(x.float(), shape, *_wide(w, b), eps),
    "aten::native_layer_norm_backward": _layer_norm_backward,
    "aten::_softmax": lambda x, axis, _: x.float().softmax(axis),
    "aten::_log_softmax": lambda x, axis, _: x.float().log_softmax(axis),
    "aten::_softmax_backward_data": lambda g, y, axis, _: aten._softmax_backward_data(g, y, axis, g.dtype),
    "aten::_log_softmax_backward_data": lambda g, y, axis, _: aten._log_softmax_backward_data(g, y, axis, g.dtype),
    "aten::mm.dtype": lambda a, b, _: torch.mm(*_wide(a, b)),
    "aten::mm.dtype_out": lambda a, b, _, out: out.copy_(torch.mm(*_wide(a, b))),
    "aten::addmm.dtype": lambda c, a, b, _, **scales: torch.addmm(*_wide(c, a, b), **scales),
    "aten::addmm.dtype_out": lambda c, a, b, _, out, **scales: out.copy_(torch.addmm(*_wide(c, a, b), **scales)),
    "aten::histc": lambda x, *more: torch.histc(x.float(), *more),
}
