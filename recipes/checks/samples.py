"""Rules for the samples of any kind of data."""

from recipes.datasets.indexed import has_samples, token_files
from recipes.datasets.summary import summary_of
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop
from recipes.spec.options import as_typed
from recipes.spec.plan import Plan
from recipes.spec.rules import findings_of, rule, warning

FOR_SAMPLES: tuple[str, ...] = (
    "skip_bad",
    "data_check",
    "data_encoding",
    "pack",
    "buckets",
    "trigger",
    "caption_dropout",
    "chat_template",
)


def findings_in_data(plan: Plan) -> Findings:
    from recipes.reading import examine

    return findings_of(lambda: examine(plan))


@rule
def sample_options(plan: Plan) -> Findings:
    """The options about samples need some that can be told apart: not synthetic ones, or token files."""
    if not has_samples(plan.data):
        for name, value in plan.changed(lambda option: option.name in FOR_SAMPLES).items():
            typed = as_typed(name, value)
            yield f"{typed} has no effect on synthetic batches or token files", drop(name, value), "data"


@rule
def mixture(plan: Plan) -> Findings:
    """Several sources of --data take no buckets, and token files mix only with plain text that is joined and cut."""
    if len(plan.data.sources) > 1 and plan.settings.get("buckets"):
        yield "--buckets takes one source of --data", drop("buckets") | "put the sources in one folder"
    if has_samples(plan.data) and (tokens := token_files(plan.data)) and plan.settings["pack"] is not None:
        typed = as_typed("pack", plan.settings["pack"])
        message = f"{tokens[0]} is one stream of tokens, and under {typed} the other sources are separate samples"
        yield (
            message,
            drop("pack", plan.settings["pack"]) if plan.was_given("pack") else "mix token files only with plain text",
        )


@warning
def data_notes(plan: Plan) -> Findings:
    """What is skipped, cut, cropped or not used, and records that still have to be encoded."""
    yield from summary_of(plan.data).notes
