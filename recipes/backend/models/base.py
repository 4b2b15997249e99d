"""What every model adapter shares. A subclass says how to build its network, where its blocks are, and its loss."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from importlib import import_module
from typing import Any, ClassVar

import lightning.pytorch as pl
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from nemo.lightning import io
from nemo.lightning.megatron_parallel import MaskedTokenLossReduction
from torch import nn

from recipes.backend import activations, tuning
from recipes.backend.data.module import Sample, Samples
from recipes.backend.data.prefetch import to_device
from recipes.backend.hollow import hollow_parameters
from recipes.backend.seeds import seed_for, seeded
from recipes.backend.strategy import dtype_of, fp8_of, layout_of
from recipes.backend.towers import Tower
from recipes.backend.weights.places import places_of
from recipes.spec.plan import Plan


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
    }


class RecipeModel(pl.LightningModule, io.IOMixin):
    """A Lightning module in the form that MegatronStrategy expects: a `config`, and the network as `module`."""

    # The repeated blocks: the units of FSDP, recompute, offload and LoRA.
    block_types: ClassVar[tuple[type, ...]] = (TransformerLayer,)
    config: TransformerConfig

    def __init__(self, plan: Plan, **options: Any) -> None:
        super().__init__(**options)
        self.plan = plan
        self.is_loaded = bool(plan.saving.init_from or plan.saving.resume)  # so only its adapters need first values

    def network(self, vp_stage: int | None) -> nn.Module:
        """Build this rank's part of the network. torch's CPU generator is seeded alike on all ranks."""
        raise NotImplementedError

    def tower_roots(self, network: nn.Module) -> Mapping[str, nn.Module | None]:
        """The module of each tower that the architecture names; None if it is on another pipeline stage."""
        (name,) = self.plan.architecture.towers
        return {name: network}

    def initialize(self, network: nn.Module) -> None:
        """Draw the weights again, if those from `network` depend on the layout."""

    def samples(self) -> Samples:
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

    def configure_model(self, vp_stage: int | None = None) -> None:
        if hasattr(self, "module"):
            return
        # NeMo always seeds it with 1234.
        model_parallel_cuda_manual_seed(self.plan.training.seed, te_rng_tracker=self.plan.kernels.cuda_graphs)
        with seeded(seed_for(self.plan.training.seed, "weights")):
            with (
                hollow_parameters(dtype_of(self.plan)) if self.is_loaded and self.plan.sharding.fsdp else nullcontext()
            ):
                network = self.network(vp_stage)
            roots = self.tower_roots(network).items()
            towers = [Tower(name, root, self.block_types) for name, root in roots if root is not None]
            for tower in towers:
                tuning.prepare(tower, self.plan.tuning)
                activations.manage(tower, self.plan.memory)
        self.initialize(network)
        network.config.block_types = list(self.block_types)
        network.config.pool_all_blocks = self.plan.sharding.double_buffer_pool == "all"
        self.module, self.towers = network, towers
        self.places = {parameter: place for tower in towers for parameter, place in places_of(tower)}

    def data_step(self, batches: Iterator[Any]) -> Sample:
        batch, *_ = next(batches)
        return to_device(batch)  # for a user's own loader; ours has moved it already

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def training_step(self, batch: Sample, batch_idx: int | None = None) -> Any:
        return self.forward_step(batch)

    @property
    def training_loss_reduction(self) -> MaskedTokenLossReduction:
        return MaskedTokenLossReduction()  # a new one for each microbatch, since it holds on to its batch


def make_model(plan: Plan) -> RecipeModel:
    return import_module(plan.architecture.backend).Model(plan)
