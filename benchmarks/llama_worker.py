"""The worker that scores a decoder with `llama-server`. Its protocol is that of scoring_worker.py.

llama.cpp's rerank route needs a classifier head that its Llama lacks, so each pair is a completion of one
token. The prompt cache computes the prefix that a query's pairs share once per slot.
"""

import json
import math
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import batched
from pathlib import Path
from urllib.request import urlopen

from jinja2 import Template
from peer_checkpoint import LOGIT_SCORE_CONFIG
from peer_environments import PEER_VARIABLES, SENTENCE_TRANSFORMERS
from scoring_worker import MAX_LENGTH, run_worker
from serving_client import start_server
from serving_peers import quantize_gguf

SLOT_COUNT = 4
LOGIT_BIAS = 50
"""Added to the logits of both answers, so that they are the two most probable tokens."""


def export_gguf(model: str, export_directory: Path, weight_type: str) -> Path:
    if not (path := export_directory / "f16.gguf").exists():
        command = [SENTENCE_TRANSFORMERS.get_python(), Path(__file__).with_name("llama_export.py")]
        subprocess.run([*command, model, path], check=True, env=PEER_VARIABLES)
    return quantize_gguf(path, weight_type)


def load_llama(
    stack: ExitStack,
    model: str,
    export_directory: Path,
    backend: str,
    precision: str,
    _: str,
    thread_count: int,
) -> Callable[..., list[float]]:
    """`stack` stops the server. The batch size is the number of prompts per HTTP request."""
    command = ["llama-server", "--model", export_gguf(model, export_directory, precision)]
    command += ["--threads", thread_count, "--parallel", SLOT_COUNT, "--ctx-size", MAX_LENGTH * SLOT_COUNT]
    command += ["--cache-ram", 0]  # Only the slots cache prompts, so a repeated request is computed again.
    server = stack.enter_context(start_server(f"{backend}-{precision}", command))
    template = Template(Path(model, "chat_template.jinja").read_text())
    settings = json.loads(Path(model, "config_sentence_transformers.json").read_text())
    instruction = settings["prompts"][settings["default_prompt_name"]]
    head = json.loads(Path(model, LOGIT_SCORE_CONFIG).read_text())
    true_id, false_id = head["true_token_id"], head["false_token_id"]
    options = {
        "n_predict": 1,
        "cache_prompt": True,
        "logit_bias": [[true_id, LOGIT_BIAS], [false_id, LOGIT_BIAS]],
        "samplers": ["top_k"],
        "top_k": 2,
        "n_probs": 2,
        "post_sampling_probs": True,
    }

    def render_prompt(query: str, passage: str) -> str:
        contents = {"system": instruction, "query": query, "document": passage}
        return template.render(messages=[{"role": role, "content": text} for role, text in contents.items()])

    def compute_logits(query: str, passages: list[str], batch_size: int) -> list[float]:
        logits = []
        for batch in batched(passages, batch_size, strict=False):
            body = options | {"prompt": [render_prompt(query, passage) for passage in batch]}
            with urlopen(f"{server.url}/completion", json.dumps(body).encode()) as response:
                results = json.load(response)
            for result in results if len(batch) > 1 else [results]:
                [position] = result["completion_probabilities"]
                probabilities = {token["id"]: token["prob"] for token in position["top_probs"]}
                logits.append(math.log(probabilities[true_id] / probabilities[false_id]))
        return logits

    return compute_logits


if __name__ == "__main__":
    with ExitStack() as exit_stack:
        run_worker(partial(load_llama, exit_stack))
