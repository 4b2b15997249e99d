"""What every model adapter shares. A subclass says how to build its network, where its blocks are, and its loss."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from importlib import import_module
from itertools import chain
from typing import Any

import lightning.pytorch as pl
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from nemo.lightning import io
from torch import Tensor, nn

from recipes.backend.data.module import Sample, Samples
from recipes.backend.data.prefetch import to_device
from recipes.backend.device import dtype_of, own_device
from recipes.backend.kernels.loss import ChunkedLoss
from recipes.backend.patches.nemo import MeanOverTokens
from recipes.backend.seeds import seeded
from recipes.backend.strategy import fp8_of, layout_of
from recipes.backend.towers import Tower
from recipes.backend.transforms import lora
from recipes.backend.transforms.compiling import compile_blocks
from recipes.backend.transforms.float8 import use_float8
from recipes.backend.transforms.gradients import fuse_gradients
from recipes.backend.transforms.offload import Offloader
from recipes.backend.transforms.recompute import recompute
from recipes.backend.transforms.swap import ON_HOST, Swapper, frozen_matrices, spread
from recipes.backend.weights.shard_metadata import metadata_of
from recipes.backend.weights.sharded_init import ShardedInit
from recipes.estimate.passes import kept_logits
from recipes.estimate.state import fused_towers, gradient_slots, pooled_tables
from recipes.spec.plan import Plan
from recipes.spec.seeds import seed_for

Loss = Callable[[Tensor, Tensor, Sample], Tensor]


def shared_config(plan: Plan) -> dict[str, Any]:
    """The settings of every Megatron config. NeMo passes only some of them on to a model's towers."""
    return {
        **layout_of(plan),
        **fp8_of(plan),
        "params_dtype": dtype_of(plan),
        "bf16": plan.training.precision != "fp32",
        # Sum the losses and divide once, so that the gradient does not depend on how the batch is split.
        "calculate_per_token_loss": True,
        "gradient_accumulation_fusion": False,
        # Batched sends between two interleaved stages are matched to the wrong receives, without any error.
        "overlap_p2p_comm": plan.parallelism.vp > 1,
        "batch_p2p_comm": plan.parallelism.vp == 1,
        "batch_p2p_sync": False,  # a wait for the device, which only old releases of torch needed
        # Transformer Engine would keep its FP8 copy of every weight, and the transpose, when FSDP frees the weight.
        "disable_parameter_transpose_cache": plan.sharding.fsdp and not plan.kernels.keep_fp8_transpose_cache,
    }


class RecipeModel(pl.LightningModule, io.IOMixin):
    """A Lightning module in the form that MegatronStrategy expects: a `config`, and the network as `module`."""

    # The repeated blocks: the units of FSDP, recompute, offload and LoRA.
    block_types: tuple[type, ...] = (TransformerLayer,)
    table_types: tuple[type, ...] = ()  # the modules of its groups that are tables
    reads_any_weight = False
    config: TransformerConfig

    def __init__(self, plan: Plan, **options: Any) -> None:
        super().__init__(**options)
        self.plan = plan
        self.is_loaded = bool(plan.saving.init_from or plan.saving.resume)  # so only its adapters need first values
        self.own_loss: Loss | None = None
        self.objective: Any = None  # what makes losses of the model's own, such as DPO
        self.batch: Sample = {}  # the microbatch in hand

    def use_loss(self, loss: Loss) -> None:
        """Train on `loss(prediction, target, batch)`. Call this before training starts."""
        self.own_loss = loss

    def network(self, vp_stage: int | None) -> nn.Module:
        """Build this rank's part of the network. torch's generators are seeded alike on all ranks."""
        raise NotImplementedError

    def tower_roots(self, network: nn.Module) -> Mapping[str, nn.Module | None]:
        """The module of each tower that the architecture names; None if it is on another pipeline stage."""
        (name,) = self.plan.architecture.towers
        return {name: network}

    def takes_adapter(self, layer: str) -> bool:
        """Whether LoRA adapts the layer that has this name within its block."""
        return lora.is_target(self.plan.tuning, layer)

    def initialize(self, network: nn.Module, sharded_init: ShardedInit) -> None:
        """Draw the weights again, if those from `network` depend on the layout."""

    def tune(self, network: nn.Module) -> None:
        """Put fused parts in the place of the network's own."""

    def is_compiled(self, tower: str) -> bool:
        return bool(self.plan.kernels.compile)

    def varies_in_size(self, tower: str) -> bool:
        """Whether the shape of a tower's input changes from one micro batch to the next."""
        return self.plan.data.varies_in_size

    def noise(self, seed: int, sample: Sample | None = None) -> Sample:
        """The random fields of one sample. The loader draws them, so they are the same on every device."""
        return {}

    def samples(self, held_out: bool = False) -> Samples:
        """The samples to train on, or else those to validate on."""
        raise NotImplementedError

    @property
    def sequence_length(self) -> int:
        """Tokens that pass between pipeline stages."""
        return 1

    def forward_step(self, batch: Sample) -> Any:
        """Run a microbatch.

        Returns losses shaped like `batch["loss_mask"]`, or hidden states before the last pipeline stage.
        """
        raise NotImplementedError

    def step_metrics(self) -> dict[str, Tensor]:
        """Further figures of the step that has just ended. Each is summed over all ranks and chunks."""
        return {}

    def configure_model(self, vp_stage: int | None = None) -> None:
        if hasattr(self, "module"):
            return
        plan, device = self.plan, own_device()
        # NeMo always seeds it with 1234.
        model_parallel_cuda_manual_seed(plan.training.seed, te_rng_tracker=plan.kernels.cuda_graphs)
        sharded_init = ShardedInit(plan, dtype_of(plan), keeps=not self.is_loaded)
        with seeded(seed_for(plan.training.seed, "weights"), device), nullcontext() if device.type == "cpu" else device:
            with sharded_init.of_blocks(self.block_types):
                network = self.network(vp_stage)
            roots = self.tower_roots(network).items()
            towers = [Tower(name, root, self.block_types) for name, root in roots if root is not None]
            for tower in towers:
                lora.prepare(tower, plan, self.takes_adapter)
        self.initialize(network, sharded_init)
        self.tune(network)
        for head in (each for each in network.modules() if isinstance(each, ChunkedLoss)):
            head.keeps_logits = kept_logits(plan) > 0
        for tower in towers:
            self._transform(tower, sharded_init)
        network.config.block_types = [*self.block_types, *(self.table_types if pooled_tables(plan) else ())]
        # Such a block waits for all its weights at once. transformers' blocks may read one past its layer's hook.
        network.config.compiled_types = self.block_types if plan.kernels.compile or self.reads_any_weight else ()
        network.config.pool_all_blocks = plan.sharding.double_buffer_pool == "all"
        network.config.gradient_slots = gradient_slots(plan)
        self.module, self.towers = network, towers
        self.in_blocks = {each for tower in towers for block in tower.blocks for each in block.parameters()}
        self.metadata = {parameter: place for tower in towers for parameter, place in metadata_of(tower)}

    def _transform(self, tower: Tower, sharded_init: ShardedInit) -> None:
        """Apply the transforms that save memory or time, from the innermost."""
        memory = self.plan.memory
        if self.plan.fp8_library == "torch" and tower.name == self.plan.architecture.towers[-1]:  # and no encoder
            use_float8(tower)
        swapped = spread(tower.blocks, memory.swap_blocks)
        tower.swapped, tower.offloaded = set(swapped), set(tower.blocks[: memory.offload_layers])
        for block in tower.blocks:
            sharded_init.finish(block, block in tower.swapped)
        if tower.name in fused_towers(self.plan) and self.is_compiled(tower.name):
            fuse_gradients(tower)
        is_frugal = tower.name in self.plan.architecture.frugal_towers
        if not (is_frugal and memory.recompute == "cheap"):  # which it does anyway
            recompute(tower, memory)  # within the graph, which then skips what backward does not need
        if self.is_compiled(tower.name):
            compile_blocks(tower, self.varies_in_size(tower.name), is_frugal)
        if tower.offloaded:
            Offloader(tower.blocks, memory.offload_layers)
        if self.plan.sharding.fsdp:
            for weight in chain(*map(frozen_matrices, swapped)):
                setattr(weight, ON_HOST, None)  # FSDP will hold its shards there
        elif swapped:
            Swapper(swapped)

    def data_step(self, batches: Iterator[Any]) -> Sample:
        batch, *_ = next(batches)
        return to_device(batch)  # for a user's own loader; ours has moved it already

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def training_step(self, batch: Sample, batch_idx: int | None = None) -> Any:
        self.batch = batch if self.own_loss else {}
        return self.objective.losses(batch) if self.objective else self.forward_step(batch)

    @property
    def training_loss_reduction(self) -> MeanOverTokens:
        return MeanOverTokens()  # a new one for each microbatch, since it holds on to its batch


def model_class(plan: Plan) -> type[RecipeModel]:
    module, _, name = plan.architecture.backend.partition(":")
    return getattr(import_module(module), name or "Model")


def make_model(plan: Plan) -> RecipeModel:
    return model_class(plan)(plan)
