"""Finds the fields of `recipes.models.hf.HuggingFace`. As a program, it reads a config.json and prints them as JSON."""

import contextlib
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from recipes.backend.hf import tiny
from recipes.backend.hf.library import make, make_empty
from recipes.backend.hf.trace import RAMP, Tally, Trace, bytes_by_module, module_of, stacked_modules
from recipes.backend.patches.transformers import known_packing
from recipes.models.hf import Blocks, HuggingFace, Kept, Product
from recipes.stored.weights import WeightsError

TOKENS = 256  # and twice as many, to tell what grows with their square
MOST_REAL_PARAMETERS = 400_000_000  # of a model that is built with values
# peft and Megatron give these no adapters either.
NOT_ADAPTED = re.compile(r"(^|\.)(experts|gate|router|shared_expert_gate)(\.|$)")


def examined(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `model`, and its `twin` if the config can be made narrow. Without one, nothing is packed or compiled."""
    model, twin, found = sized(config), None, {}
    with contextlib.suppress(Exception):  # whatever a config of other proportions makes the library raise
        twin = sized(tiny.narrowed(config))
    if small := next((each for each in (twin, model) if each and each.parameters <= MOST_REAL_PARAMETERS), None):
        found = _behaviour(small)
    return {"model": asdict(replace(model, **found)), "twin": twin and asdict(replace(twin, **found))}


def _behaviour(small: HuggingFace) -> dict[str, Any]:
    torch.manual_seed(0)
    model = make(json.loads(small.config), torch.float32)
    is_causal, packs = tiny.dependencies(model)
    if not is_causal:
        raise WeightsError(f"a token of {small.model_type} depends on later ones, so it is no causal language model")
    # A recurrent layer, which cannot be packed, is unrolled anew for each length.
    return {"packs": packs, "compiles": packs and tiny.compiles(model, list(stacked_modules(model).values()))}


def sized(config: Mapping[str, Any]) -> HuggingFace:
    model = _without_values(config)
    text = model.config.get_text_config()
    context = value if type(value := getattr(text, "max_position_embeddings", None)) is int and value > 0 else None
    try:
        short, long = _traces(model, context)
    except Exception:  # some layers choose their path by their values
        if sum(weight.numel() for weight in model.parameters()) > MOST_REAL_PARAMETERS:
            raise
        short, long = _traces(model := make(config, torch.bfloat16), context)
    weights, table, head = dict(model.named_parameters()), model.get_input_embeddings(), model.get_output_embeddings()
    if type(head) is not nn.Linear or head.out_features != table.num_embeddings:
        raise WeightsError("its output layer is not one linear layer over the vocabulary")
    is_tied = head.weight is table.weight
    if len(list(model.named_parameters(remove_duplicate=False))) > len(weights) + is_tied:
        raise WeightsError("its layers share weights, which FSDP cannot shard")
    used = {name: weight for name, weight in weights.items() if name in long.touched or ".experts." in name}
    blocks = tuple(_kinds(model, used, short, long))
    if not blocks:
        raise WeightsError("it has no list of blocks")
    rows, hidden = head.weight.shape
    others = sum(weight.numel() for weight in used.values()) - sum(each.count * each.parameters for each in blocks)
    spans = (getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size"))
    scale, cap = _scale_and_cap(long.logits.detach().flatten().double()) if head.bias is None else (None, None)
    return HuggingFace(
        json.dumps(config),
        rows=rows,
        vocabulary=rows,
        hidden=hidden,
        tied=is_tied,
        context=context,
        window=min((each for each in spans if type(each) is int and each > 0), default=None),
        blocks=blocks,
        other_parameters=others - rows * hidden * (1 if is_tied else 2),
        unused=_outermost(weights.keys() - used.keys(), set(used)),
        fixed=_outermost({name for name in used if name not in long.trained and ".experts." not in name}, long.trained),
        logit_scale=scale,
        logit_cap=cap,
    )


def _without_values(config: Mapping[str, Any]) -> Any:
    """Only the weights are fake, so the model can still look at its tokens, positions and masks."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        return None if weight is None or hasattr(weight, "fake_mode") else mode.from_tensor(weight)

    with nn.modules.module.register_module_parameter_registration_hook(fake):
        return make_empty(config, torch.bfloat16)


def _traces(model: Any, context: int | None) -> tuple[Trace, Trace]:
    tokens = min(TOKENS, (context or 2 * TOKENS) // 2)
    with known_packing(False):
        return Trace(model, tokens), Trace(model, 2 * tokens)


def _kinds(model: Any, weights: Mapping[str, nn.Parameter], short: Trace, long: Trace) -> Iterator[Blocks]:
    """Blocks are of one kind if they have the same class and weights. The first stands for the rest."""
    kinds: dict[tuple[Any, ...], list[str]] = {}
    for path in long.blocks:
        shapes = [
            (name.removeprefix(path), each.shape) for name, each in weights.items() if name.startswith(f"{path}.")
        ]
        kinds.setdefault((type(model.get_submodule(path)).__name__, *shapes), []).append(path)
    named = Counter[str]()
    for (name, *shapes), paths in kinds.items():
        named[name] += 1
        before, after, tokens = short.blocks[paths[0]], long.blocks[paths[0]], short.tokens
        yield Blocks(
            name if named[name] == 1 else f"{name} {named[name]}",
            len(paths),
            sum(shape.numel() for _, shape in shapes),
            _growth(before.other_products, after.other_products, tokens)[1] / 2,
            tuple(_products(paths[0], after, long)),
            tuple(_kept(before, after, tokens)),
        )


def _products(path: str, tally: Tally, trace: Trace) -> Iterator[Product]:
    for weight, (rows, inputs, outputs) in tally.products.items():
        name = weight.removeprefix(f"{path}.").removesuffix(".weight")
        is_adapted = name in tally.called and weight in trace.trained and not NOT_ADAPTED.search(name)
        target = "attention" if module_of(name) == "core_attn" else "mlp"
        yield Product(name, inputs, outputs, rows / trace.tokens, target if is_adapted else "")


def _kept(short: Tally, long: Tally, tokens: int) -> Iterator[Kept]:
    eager, compiled = (
        [bytes_by_module(getattr(each, name)) for each in (short, long)] for name in ("saved", "around_products")
    )
    for module in eager[1]:
        each, per_pair = _growth(eager[0][module], eager[1][module], tokens)
        yield Kept(module, each, _growth(compiled[0][module], compiled[1][module], tokens)[0], per_pair)


def _growth(short: int, long: int, tokens: int) -> tuple[float, float]:
    """The share of each token and of each pair, in a figure of this many tokens and of twice as many."""
    per_pair = max(long - 2 * short, 0) / (2 * tokens**2)
    return max(long / (2 * tokens) - per_pair * 2 * tokens, 0), per_pair


def _scale_and_cap(logits: torch.Tensor) -> tuple[float | None, float | None]:
    """From what the model made of RAMP, in the place of its output layer's products."""
    if logits.shape == RAMP.shape:
        scale, cap = float(f"{logits[0] / RAMP[0]:.6g}"), float(f"{logits[-1]:.6g}")
        if torch.allclose(logits, scale * RAMP, rtol=1e-5):
            return scale, None
        if torch.allclose(logits, cap * torch.tanh(scale * RAMP / cap), rtol=1e-5):
            return scale, cap
    return None, None


def _outermost(names: set[str], others: set[str]) -> tuple[str, ...]:
    """The fewest modules and weights that hold these weights, and none of the others."""
    taken = {".".join(name.split(".")[:depth]) for name in others for depth in range(name.count(".") + 2)}
    prefixes = ((".".join(name.split(".")[: depth + 1]) for depth in range(name.count(".") + 1)) for name in names)
    return tuple(sorted({next(prefix for prefix in each if prefix not in taken) for each in prefixes}))


if __name__ == "__main__":
    try:
        result = examined(json.load(sys.stdin))
    except WeightsError as error:
        result = {"error": str(error)}
    except Exception as error:
        result = {
            "error": f"transformers fails on it with {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        }
    print("\n" + json.dumps(result))
