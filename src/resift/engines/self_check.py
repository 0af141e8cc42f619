"""The bundled text that int8 is calibrated on, and that every precision is checked on."""

import functools
import tomllib
from dataclasses import replace
from importlib.resources import files
from itertools import product
from typing import Literal

from resift.inputs.sequences import PackedSequences
from resift.inputs.windows import Pair
from resift.models.loading import Model
from resift.models.options import MAX_WINDOWS

Purpose = Literal["calibration", "check"]


@functools.cache
def load_sample_pairs(purpose: Purpose) -> list[Pair]:
    """Each topic's pairs, and then all the passages as one, which fills a window of 512 tokens."""
    topics = tomllib.loads((files("resift.engines") / "probe_text.toml").read_text(encoding="utf-8"))[purpose]
    pairs = [pair for topic in topics for pair in product(topic["queries"], topic["passages"])]
    return [*pairs, (pairs[0][0], " ".join(dict.fromkeys(passage for _, passage in pairs)))]


def tokenize_sample(model: Model, purpose: Purpose) -> PackedSequences:
    """It has every window, so that the result does not depend on `long`."""
    return replace(model.tokenizer, max_windows=MAX_WINDOWS)(load_sample_pairs(purpose)).sequences
