"""megatron-core, but for its FSDP."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from megatron.core import optimizer as optimizers
from megatron.core.distributed import DistributedDataParallel
from megatron.core.extensions import transformer_engine
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe import moe_utils, router, token_dispatcher
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from megatron.core.transformer.torch_norm import L2Norm
from megatron.core.utils import get_pg_size
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from recipes.backend.patches import Changes, Patch, loaded_modules, replacing


def in_place_of_transformer_engine(stand_ins: Mapping[str, object]) -> Patch:
    """NeMo's layer specs name Transformer Engine's classes, with no way to ask for others.

    This replaces them wherever they have been imported already. Later imports then find the stand-ins.
    """

    def changes() -> Changes:
        originals = {
            id(real): new for name, new in stand_ins.items() if (real := getattr(transformer_engine, name, None))
        }
        yield from replacing(lambda value: originals.get(id(value), value))
        yield from ((gpt_layer_specs, name, stand_ins[name]) for name in ("TESpecProvider", "TENorm"))
        for module in loaded_modules():  # where an import failed, the name holds None
            yield from (
                (module, name, new) for name, new in stand_ins.items() if vars(module).get(name, new) is not new
            )

    return Patch(changes)


@Patch
def router_without_transformer_engine() -> Changes:
    """The router tests a name that is undefined without Transformer Engine."""
    yield moe_utils, "te_general_gemm", None


@Patch
def dispatcher_without_a_graph() -> Changes:
    """The dispatcher of tokens stores the router's scores, only to know their type.

    In a recomputed block, their graph would keep all that was made again before them, until the next micro batch.
    """
    prepare = MoEAlltoAllTokenDispatcher.dispatch_preprocess

    def prepare_and_forget(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return prepare(self, *args, **kwargs)
        finally:  # torch ends a recomputation with an exception
            self.probs = self.probs.detach()

    yield MoEAlltoAllTokenDispatcher, "dispatch_preprocess", prepare_and_forget


@Patch
def recompute_ends_at_the_experts() -> Changes:
    """A block is recomputed up to the last tensor that it saves, which is the order of the tokens as they come back.

    This keeps that small tensor apart, so that the experts' outputs are not sent back a second time.
    """
    keeping = saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor)
    usual = token_dispatcher.unpermute

    def unpermute(*args: Any, **kwargs: Any) -> Tensor:
        with keeping:
            return usual(*args, **kwargs)

    yield token_dispatcher, "unpermute", unpermute


class _AlsoMinimized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, loss: Tensor) -> Tensor:
        ctx.save_for_backward(loss)
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.ones_like(*ctx.saved_tensors)


@Patch
def traceable_balance_loss() -> Changes:
    """The router logs its loss by layer number, to a table that NeMo never reads, so each layer would compile anew.

    It also scales the loss by a variable of a class, which torch cannot trace. For a loss that is summed, that is one.
    And it counts the loss for every token, while the sum is divided by the trained ones: `trained_share` mends that.
    """
    attach = router.TopKRouter.attach_and_log_load_balancing_loss

    def attach_plainly(self: Any, scores: Tensor, weight: float, loss: Tensor, *more: Any) -> Tensor:
        if hasattr(self, "trained_share"):
            return _AlsoMinimized.apply(scores, loss * len(scores) * self.trained_share)
        return attach(self, scores, weight, loss, *more)

    yield router.TopKRouter, "attach_and_log_load_balancing_loss", attach_plainly


@cache
def plain_linears(multiply: Callable[..., Tensor]) -> Patch:
    """Megatron's linear layers run their backward in Python, and take no packed or FP8 weights of ours.

    Without TP a plain one does the same, unless it is to add its gradient in place. A compiled one also takes an
    `adapter`, which makes LoRA's part of the product from the input.
    """

    def plainly(forward: Callable) -> Callable:
        def plain(
            self: Any, input_: Tensor, *args: Any, adapter: Any = None, **kwargs: Any
        ) -> tuple[Tensor, Tensor | None]:
            is_special = not torch.compiler.is_compiling() and (args or kwargs or _needs_megatrons(self))
            if is_special or get_pg_size(self.tp_group) > 1:
                return forward(self, input_, *args, **kwargs)
            added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
            return multiply(self, input_, added, None if adapter is None else adapter(input_)), returned

        return plain

    gating = router.Router.gating

    def plain_gating(self: Any, tokens: Tensor) -> Tensor:
        return nn.functional.linear(tokens, self.weight) if torch.compiler.is_compiling() else gating(self, tokens)

    def changes() -> Changes:
        yield from ((layer, "forward", plainly(layer.forward)) for layer in (ColumnParallelLinear, RowParallelLinear))
        yield router.Router, "gating", plain_gating

    return Patch(changes)


def _needs_megatrons(layer: Any) -> bool:
    adds_in_place = layer.gradient_accumulation_fusion and layer.weight.requires_grad
    return layer.config.cpu_offloading or adds_in_place


@Patch
def rotation_without_copies() -> Changes:
    """Unfused RoPE slices each head and joins it again, also when all of it is rotated. That doubles its time."""
    rotate = rope_utils._apply_rotary_pos_emb_bshd

    def rotate_whole(t: Tensor, freqs: Tensor, rotary_interleaved: bool = False, **more: Any) -> Tensor:
        if freqs.shape[-1] < t.shape[-1] or more.get("multi_latent_attention") or more.get("mscale", 1) != 1:
            return rotate(t, freqs, rotary_interleaved, **more)
        if rotary_interleaved and t.dtype == freqs.dtype == torch.float32 and not torch.compiler.is_compiling():
            turns = torch.complex(freqs[..., ::2].cos(), freqs[..., ::2].sin())  # a pair has one angle
            return torch.view_as_real(torch.view_as_complex(t.unflatten(-1, (-1, 2))) * turns).flatten(-2)
        pairs, axis = ((-1, 2), -1) if rotary_interleaved else ((2, -1), -2)
        x, y = t.unflatten(-1, pairs).unbind(axis)
        turned = torch.stack((-y, x), axis).flatten(-2)
        # `as_strided` makes the compiler store them. It would otherwise work them out again for every head.
        cos, sin = (each.to(t.dtype).as_strided(each.shape, each.stride()) for each in (freqs.cos(), freqs.sin()))
        return torch.addcmul(t * cos, turned, sin)

    yield rope_utils, "_apply_rotary_pos_emb_bshd", rotate_whole


@Patch
def fused_l2_norm() -> Changes:
    """Llama 4's norm of queries and keys is written out, and keeps an fp32 copy of them. torch has it as one kernel."""
    yield L2Norm, "forward", lambda self, x: nn.functional.rms_norm(x, x.shape[-1:], eps=self.eps)


@Patch
def gather_before_blocks() -> Changes:
    """An overlapped gather waits in a hook on every module. In a compiled block, each would break the graph.

    For the config's `compiled_types`, the block waits for all of its modules.
    """
    enable = DistributedDataParallel.enable_forward_pre_hook

    def enable_outside_blocks(self: Any) -> None:
        enable(self)
        handles, wait = self.remove_forward_pre_hook_handles, self._make_forward_pre_hook()

        def wait_for_all(modules: list[nn.Module], *unused: Any) -> None:
            for module in modules:
                wait(module)

        types = getattr(self.config, "compiled_types", ())
        blocks: list[nn.Module] = [module for module in self.module.modules() if isinstance(module, types)]
        for block in blocks:
            for module in block.modules():
                handles[module].remove()
            # A hook takes the host 20 microseconds, so one module stands for each bucket of weights.
            by_bucket = {
                self.param_to_bucket_group[weight]: module
                for module in block.modules()
                for weight in module.parameters(recurse=False)
                if weight in self.param_to_bucket_group
            }
            handles[block] = block.register_forward_pre_hook(partial(wait_for_all, [*by_bucket.values()]))

    yield DistributedDataParallel, "enable_forward_pre_hook", enable_outside_blocks


def loss_from_head(decoder: nn.Module) -> None:
    """The decoder makes all its logits, and then the loss. This hands the labels to its output layer instead."""

    def postprocess(usual: Callable, hidden_states: Tensor, labels: Tensor | None, **rest: Any) -> Tensor:
        if labels is None:
            return usual(hidden_states=hidden_states, labels=None, **rest)
        tied = decoder.shared_embedding_or_output_weight() if decoder.share_embeddings_and_output_weights else None
        return decoder.output_layer(hidden_states, weight=tied, labels=labels)

    decoder._postprocess = partial(postprocess, decoder._postprocess)


@Patch
def torch_adam() -> Changes:
    """Megatron takes the Adam of Transformer Engine or Apex wherever it finds one, and has no setting for that."""
    yield optimizers, "USING_PYTORCH_OPTIMIZER", True


@Patch
def no_master_weights() -> Changes:
    """Megatron's optimizers make their fp32 master weights on the GPU. In here, they get views of the weights."""
    yield from ((Tensor, name, lambda self: self) for name in ("clone", "float"))


def drop_gradient_buffer(ddp: DistributedDataParallel) -> None:
    """DDP zeroes a buffer and adds each gradient into it, also when a step has only one gradient to add.

    This frees the buffer of a lone rank. A weight's `main_grad` is then the tensor that backward made, which takes no
    memory during the forward pass.
    """

    def clear() -> None:
        for weight in ddp.params_with_grad:
            weight.main_grad = None

    def collect() -> None:
        for weight in ddp.params_with_grad:
            weight.main_grad, weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad, None

    clear()
    ddp.grad_accs.clear()  # DDP's hooks go with them
    for buffer in ddp.buffers + ddp.expert_parallel_buffers:
        buffer.grad_data.untyped_storage().resize_(0)
    ddp.zero_grad_buffer, ddp.finish_grad_sync = clear, collect


def claim_main_gradient(weight: Any) -> tuple[Tensor, bool]:
    """The weight's part of the buffer of gradients, and whether that is empty. Megatron then adds nothing to it itself.

    DDP keeps a sum there. FSDP has a new bucket for each micro batch, if it has other ranks to reduce that with.
    """
    is_empty = False
    if hasattr(weight, "get_main_grad") and not weight.grad_added_to_main_grad:
        weight.main_grad, is_empty = weight.get_main_grad(), weight._gbuf.is_data_distributed
    weight.grad_added_to_main_grad = True
    return weight.main_grad, is_empty


def start_of_share(optimizer: DistributedOptimizer, parameter: nn.Parameter) -> int:
    """Where this rank's part of a flattened parameter starts. The optimizer tells only through a private method."""
    return optimizer._get_model_param_range_map(parameter)["param"].start


def has_captured_graphs(module: nn.Module) -> bool:
    """Whether a layer replays CUDA graphs. One that was asked to has a manager, even if nothing is ever captured."""
    manager = getattr(module, "cudagraph_manager", None)
    return manager is not None and any(runner.cudagraph_created for runner in manager.cudagraph_runners)


@contextmanager
def any_shape(network: nn.Module) -> Iterator[None]:
    """CUDA graphs and the buffers of TP overlap fit only a micro batch of training. In here, layers do without them."""
    with ExitStack() as undo:
        for layer in network.modules():
            if hasattr(layer, "cudagraph_manager"):
                undo.callback(setattr, layer, "cudagraph_manager", layer.cudagraph_manager)
                del layer.cudagraph_manager
            for name in [name for name in vars(layer) if name.startswith(("ub_overlap_", "ub_bulk_"))]:
                undo.enter_context(mock.patch.object(layer, name, False))
        yield


def mend_transformer_engine_layers(decoder: nn.Module) -> None:
    """Megatron asks each part of an MLP for its shards, which Transformer Engine's activation function cannot answer.

    And it tells a shared expert to save its input unquantized, which that library refuses under delayed scaling.
    """
    for layer in decoder.modules():
        if isinstance(layer, MLP) and isinstance(layer.activation_func, nn.Module):
            layer.activation_func.sharded_state_dict = lambda *args: {}
        if isinstance(layer, SharedExpertMLP) and layer.config.fp8 and layer.config.fp8_recipe == "delayed":
            layer.linear_fc1.save_original_input = False
