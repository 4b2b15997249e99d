"""Each twin's losses, against those that it had when they were recorded.

A refactoring must leave them as they are. To accept a change, set MEGARECIPES_UPDATE_GOLDEN=1 and read the diff.
"""

import json
import os

import pytest

from tests.helpers import ALL_TWINS, PIPELINES, ROOT, recipe_of
from tests.ranks import trained

GOLDEN = ROOT / "tests" / "fixtures" / "golden-losses.json"


@pytest.mark.parametrize("finetune", ["none", "lora"])
@pytest.mark.parametrize(("family", "model"), [*ALL_TWINS, *PIPELINES])
def test_a_twin_has_its_golden_losses(family, model, finetune):
    run = trained(recipe_of(family, model, num_gpus=1, max_steps=3, finetune=finetune))
    golden, name = json.loads(GOLDEN.read_text()), f"{family} {model} {finetune}"
    if os.getenv("MEGARECIPES_UPDATE_GOLDEN"):
        golden[name] = {"losses": run.losses, "grad_norms": run.grad_norms}
        GOLDEN.write_text(json.dumps(golden, indent=1) + "\n")
    # Other processors sum in another order.
    assert run.losses == pytest.approx(golden[name]["losses"], rel=2e-5)
    assert run.grad_norms == pytest.approx(golden[name]["grad_norms"], rel=2e-4)
