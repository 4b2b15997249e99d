"""A data set without the samples that --skip-bad leaves out, split between training and validation."""

from recipes.datasets.reader import Reader
from recipes.datasets.selection import Selection
from recipes.datasets.survey import Survey
from recipes.files.text import DataError
from recipes.spec.data import Data


def usable(reader: Reader, data: Data, held_out: bool, sized: bool) -> Selection:
    """The samples to train on, or else those to validate on; with the size of each if `sized`.

    If the check has left no index of them, one rank makes it, and the others wait for that.
    """
    survey = Survey(reader, len(reader)) if data.skip_bad or (sized and not reader.known_sizes) else None
    findings = [DataError(message, fix) for message, fix in survey.findings] if survey else []
    if survey and data.skip_bad:
        print(f"skipping {len(survey.bad):,} of {len(reader):,} samples", *findings, sep="\n")
    elif findings:
        raise findings[0]
    if survey and len(survey.bad) == len(reader):
        raise DataError(f"--data {data.path} has no sample that can be trained on")
    return Selection(reader, survey, held_out)
