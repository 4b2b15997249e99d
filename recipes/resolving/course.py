"""How long a run on real data trains, in what batches and on what schedule. docs/defaults.md cites the sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil
from typing import Any

from recipes.spec.data import Captioned
from recipes.spec.features.tuning import trains_only_the_projector
from recipes.spec.plan import Plan


@dataclass(frozen=True)
class Course:
    """A reference recipe, and how it shrinks for less data. A run makes one pass over data that is large enough."""

    name: str
    batch: int | None  # the global batch; the preset's if None
    least_steps: int  # smaller data gets smaller batches, and is repeated, to make this many
    most_epochs: int  # but no more often than this
    warmup_ratio: float = 0
    most_warmup: int = 2**31  # steps
    floor: float = 0  # where the rate's decay ends, as a share of its peak
    options: Mapping[str, Any] = field(default_factory=dict)

    def batch_for(self, sequences: int, usual: int) -> int:
        """The reference's batch, or the largest power of two below it that makes enough steps."""
        most = max(self.most_epochs * sequences // self.least_steps, 1)
        return wanted if (wanted := self.batch or usual) <= most else 1 << most.bit_length() - 1

    def steps_for(self, sequences: int, batch: int) -> int:
        return max(ceil(sequences / batch), min(self.least_steps, self.most_epochs * sequences // batch))


_NEMO = {"lr_schedule": "cosine", "lr": 3e-4, "adam_beta2": 0.95, "adam_eps": 1e-5, "weight_decay": 0.1}
_LLAVA = {"lr_schedule": "cosine", "weight_decay": 0.0}
LANGUAGE_PRETRAINING = Course("NeMo's pretraining recipe", 512, 100, 4, 0.1, 2000, 0.1, _NEMO)
PROJECTOR_TRAINING = Course("LLaVA's first stage", 256, 100, 3, 0.03, options=_LLAVA)
LANGUAGE_TUNING = Course("LLaVA's instruction tuning", 128, 100, 3, 0.03, options=_LLAVA)
PREFERENCE_TUNING = Course("Zephyr's DPO recipe", 128, 100, 3, 0.1, options=_LLAVA)
IMAGE_PRETRAINING = Course("diffusers' text-to-image example", None, 100, 100, 0.1, 500)
IMAGE_TUNING = Course("diffusers' DreamBooth example", 4, 500, 100)
BY_SIZE = "the size of --data"  # a reason for what is implied


def course_of(plan: Plan) -> Course:
    is_tuning = plan.tuning.finetune != "none"
    if isinstance(plan.data, Captioned):
        return IMAGE_TUNING if is_tuning else IMAGE_PRETRAINING
    if plan.settings["objective"] == "dpo":
        return PREFERENCE_TUNING
    if trains_only_the_projector(plan.tuning.freeze):
        return PROJECTOR_TRAINING
    return LANGUAGE_TUNING if is_tuning else LANGUAGE_PRETRAINING
