"""Reads a config.json, and prints the facts of its model as JSON. An argument is the folder of its processor."""

import json
import sys
from pathlib import Path

from recipes.models.hf_text.facts import examined
from recipes.models.hf_vision.facts import examined_with_images
from recipes.stored.weights import WeightsError

try:
    config = json.load(sys.stdin)
    result = examined_with_images(config, Path(sys.argv[1])) if sys.argv[1:] else examined(config)
except WeightsError as error:
    result = {"error": str(error)}
except Exception as error:
    result = {"error": f"transformers fails on it with {type(error).__name__}: {' '.join(str(error).split())[:300]}"}
print("\n" + json.dumps(result))
