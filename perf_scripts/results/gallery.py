"""A run's samples as a table for the HTML report: a row for each step, and a column for each prompt."""

import io
from base64 import b64encode
from pathlib import Path

from perf_scripts.results.plots import text
from perf_scripts.results.runs import Run
from recipes.stored.samples import samples_in

MOST_STEPS = 12
SIDE = 384  # of an image's preview
MOST_CLIP_BYTES = 2_000_000


def gallery(run: Run) -> list[str]:
    samples = samples_in(run.path)
    if not (samples and run.recipe):
        return []
    steps, prompts = list(samples), dict(enumerate(run.recipe.records.sample_prompt, start=1))
    shown = dict.fromkeys(steps[round(each * (len(steps) - 1) / (MOST_STEPS - 1))] for each in range(MOST_STEPS))
    header = "".join(f'<th scope="col">{text(prompt)}</th>' for prompt in ("step", *prompts.values()))
    rows = [
        f'<tr><th scope="row">{step}</th>'
        + "".join(f"<td>{_cell(samples[step].get(number), prompt)}</td>" for number, prompt in prompts.items())
        + "</tr>"
        for step in shown
    ]
    left = [f"<p>These are {len(shown)} of the {len(steps)} steps in samples/.</p>"] if len(shown) < len(steps) else []
    table = f'<div class="scroll"><table class="samples">\n<thead><tr>{header}</tr></thead>'
    return [f"<h2>Samples of {text(run.name)}</h2>", table, *rows, "</table></div>", *left]


def _cell(file: Path | None, prompt: str) -> str:
    if file is None:
        return ""
    try:
        if file.suffix == ".txt":
            return "<br>".join(map(text, file.read_bytes().decode(errors="replace").splitlines()))
        if file.suffix == ".png":
            return f'<img alt="{text(prompt)}" src="data:image/jpeg;base64,{b64encode(_preview(file)).decode()}">'
        if file.stat().st_size > MOST_CLIP_BYTES:
            return f"samples/{file.name} is too large for this page"
        return f'<video controls loop src="data:video/mp4;base64,{b64encode(file.read_bytes()).decode()}"></video>'
    except OSError:
        return f"samples/{file.name} cannot be read"


def _preview(file: Path) -> bytes:
    from PIL import Image

    with Image.open(file) as image:
        image.thumbnail((SIDE, SIDE))
        image.convert("RGB").save(encoded := io.BytesIO(), "jpeg", quality=85)
    return encoded.getvalue()
