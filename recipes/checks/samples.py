"""Rules for bad samples, in any kind of data."""

from recipes.checks.registry import rule, warning
from recipes.datasets.indexed import token_prefix
from recipes.datasets.survey import noticed
from recipes.spec.data import Data, Text
from recipes.spec.faults import Findings
from recipes.spec.options import as_typed
from recipes.spec.plan import Plan


def has_samples(data: Data) -> bool:
    """Whether the data is made of samples that can be read one by one. Synthetic batches and token files are not."""
    return data.path is not None and not (isinstance(data, Text) and token_prefix(data.location))


@rule
def sample_options(plan: Plan) -> Findings:
    """The options about bad samples need samples that can be told apart: not synthetic ones, or token files."""
    if not has_samples(plan.data):
        for name, value in plan.changed(lambda option: option.name in ("skip_bad", "data_check")).items():
            typed = as_typed(name, value)
            yield f"{typed} has no effect on synthetic batches or token files", f"drop {typed}", "data"


@warning
def data_notes(plan: Plan) -> Findings:
    """Samples that are skipped, files that are left out, and records that still have to be encoded."""
    yield from noticed(plan.data)
