"""One forward pass of a model, with each product and each tensor that autograd keeps. Fake tensors will do."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

MODULES = {"core_attn": "attn|attention|mixer", "mlp": "mlp|feed_forward|moe|ffn"}  # by the names of a block's children
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "grouped_mm_fallback")
RAMP = torch.tensor([0.001, 0.5, 2, -7, 19, 45, -80, 300, 1e7], dtype=torch.float64)


@dataclass
class Tally:
    """What one block did. Bytes are by the block's module, and then by the memory that they are in."""

    products: dict[str, tuple[int, int, int]] = field(default_factory=dict)  # by weight: rows, inputs and outputs
    other_products: int = 0  # multiplications within attention
    saved: dict[int, tuple[str, int]] = field(default_factory=dict)
    around_products: dict[int, tuple[str, int]] = field(default_factory=dict)  # all that a compiled block keeps
    called: set[str] = field(default_factory=set)  # its linear layers
    passes: int = 0


def bytes_by_module(tensors: dict[int, tuple[str, int]]) -> Counter[str]:
    totals = Counter[str]()
    for module, size in tensors.values():
        totals[module] += size
    return totals


def stacked_modules(module: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """The outermost members of lists that have layers of their own: the blocks, of any tower."""
    found = {}
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and any(
            each.ndim > 1 for part in child.children() for each in part.parameters()
        ):
            found[path + name] = child
        else:
            found |= stacked_modules(child, f"{path}{name}.")
    return found


class Trace(TorchDispatchMode):
    def __init__(self, model: Any, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self.tokens, self.blocks = inputs["input_ids"].numel(), defaultdict[str, Tally](Tally)
        self.weights = {_memory(weight): name for name, weight in model.named_parameters()}
        self.touched: set[str] = set()
        self._block, self._module, self._held = "", "", list[Tensor]()  # held, so that no memory is used twice
        hooks = [hook for name, block in stacked_modules(model).items() for hook in self._follow(name, block)]
        hooks.append(model.get_output_embeddings().register_forward_hook(self._ramp))
        try:
            with self, saved_tensors_hooks(self._save, lambda tensor: tensor):
                self.logits = model(**inputs, use_cache=False).logits  # what the model makes of RAMP
        finally:
            for hook in hooks:
                hook.remove()
        self.trained = {self.weights[_memory(weight)] for weight in _leaves(self._output)}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        given = [each for each in _pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        name, used = operator.overloadpacket.__name__, [self.weights.get(_memory(each)) for each in given]
        if operator.namespace != "prim":
            self.touched.update(filter(None, used))
        if not self._block:
            return result
        tally = self.blocks[self._block]
        if name in PRODUCTS:
            left, weight = given[1:3] if name in ("addmm", "baddbmm") else given[:2]
            if owner := self.weights.get(_memory(weight)):
                rows = left.numel() // left.shape[-1] + tally.products.get(owner, [0])[0]
                tally.products[owner] = rows, left.shape[-1], result.shape[-1]
            else:
                tally.other_products += result.numel() * left.shape[-1]
            self._note(tally.around_products, left, result)
        elif "scaled_dot_product" in name:
            query, key, value = given[:3]
            tally.other_products += query.numel() // query.shape[-1] * key.shape[-2] * (key.shape[-1] + value.shape[-1])
            # Normalized queries and keys are kept beside the projections that they come from.
            has_norms = any(each.startswith(self._block) and "k_norm" in each for each in self.touched)
            self._note(tally.around_products, result[0], *([query, key] if has_norms else []))
        return result

    def _follow(self, path: str, block: nn.Module) -> list[Any]:
        def at(block: str, module: str = "") -> Any:
            def hook(*unused: Any) -> None:
                self._block, self._module = block, module

            return hook

        def count(*unused: Any) -> None:
            self.blocks[path].passes += 1

        hooks = [block.register_forward_pre_hook(each) for each in (at(path), count)]
        hooks.append(block.register_forward_hook(at("")))
        for name, child in block.named_children():
            if (module := module_of(name)) and list(child.children()):
                hooks += [child.register_forward_pre_hook(at(path, module)), child.register_forward_hook(at(path))]
        for name, layer in block.named_modules():
            if type(layer) is nn.Linear:
                hooks.append(layer.register_forward_pre_hook(lambda *_, name=name: self.blocks[path].called.add(name)))
        return hooks

    def _ramp(self, head: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        self._output = output
        return RAMP.clone().view(1, 1, -1)

    def _save(self, tensor: Tensor) -> Tensor:
        if self._block:
            self._note(self.blocks[self._block].saved, tensor)
        return tensor

    def _note(self, tensors: dict[int, tuple[str, int]], *found: Tensor) -> None:
        for tensor in found:
            if (memory := _memory(tensor)) not in self.weights:
                tensors.setdefault(memory, (self._module, tensor.untyped_storage().nbytes()))
                self._held.append(tensor)


def module_of(layer: str) -> str:
    """The word of --recompute-modules for a name within a block. Empty if it has none."""
    return next((word for word, pattern in MODULES.items() if re.search(pattern, layer.partition(".")[0])), "")


def _memory(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _leaves(output: Tensor) -> list[Tensor]:
    """The weights that a gradient would reach."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
