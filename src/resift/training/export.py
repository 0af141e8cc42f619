"""The model directories of training: one output, fp32 safetensors, and stored `max_length` and `long`."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from resift.engines.transformers import load_classifier
from resift.errors import ResiftError
from resift.models.builtin_prompts import BUILTIN_PROMPTS
from resift.models.checkpoint import (
    FORMAT_VERSION,
    MERGER_FILE,
    Checkpoint,
    CheckpointConfig,
    IncompleteCheckpointError,
    save_tensors,
)
from resift.models.heads import has_scoring_modules, is_saved_as_classifier
from resift.models.hub import open_checkpoint
from resift.models.labels import find_relevant_label
from resift.models.layouts import convert_config
from resift.models.loading import load_model, resolve_max_length
from resift.models.merger import Merger
from resift.models.options import LongMode, ModelOptions
from resift.models.prompt_export import export_prompt
from resift.models.prompts import check_instruction, find_prompt, find_score_tokens
from resift.models.tokenizer import load_tokenizer
from resift.models.training_queries import TRAINING_QUERIES_FILE, TrainingQueries, read_training_queries
from resift.training.options import TrainingOptions, get_requested_long_mode

_DEFAULT_MERGER = Merger("attention", 192)
_SENTENCE_TRANSFORMERS_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


@dataclass(frozen=True)
class StartModel:
    """The model that training starts from."""

    name: str
    revision: str | None
    fingerprint: str
    new_head: bool
    training_queries: TrainingQueries = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The stored form, in a training record."""
        return {
            "name": self.name,
            "revision": self.revision,
            "fingerprint": self.fingerprint,
            "new_head": self.new_head,
        }


def export_baseline(options: ModelOptions, directory: Path, seed: int) -> StartModel:
    """Save any encoder or re-ranker in the training format, with its own `max_length` and `long`."""

    def check_config(config: CheckpointConfig) -> None:
        check_instruction(config.name, find_prompt(config, options.prompt), options.instruction)
        resolve_max_length(config, options.max_length)

    checkpoint = open_checkpoint(options.model, options.revision, check_config)
    prompt = find_prompt(checkpoint, options.prompt)
    # It also raises if the tokenizer is unusable.
    score_tokens = find_score_tokens(checkpoint, prompt, load_tokenizer(checkpoint))
    instruction = options.instruction or checkpoint.training_config.get("instruction")
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    if score_tokens or has_scoring_modules(checkpoint):
        new_head = False
        copy_settings(checkpoint, directory)
        checkpoint.save_weights(directory, {})
        if (
            not score_tokens
            and load_model(ModelOptions(str(directory), label=options.label, prompt=options.prompt)).label
        ):
            raise ResiftError(
                f"The head modules of {checkpoint.name} output several labels. Training requires one output."
            )
    else:
        new_head = _export_classifier(checkpoint, directory, options.label, seed)
        for name in _SENTENCE_TRANSFORMERS_FILES if prompt and not new_head else ():
            _copy_if_present(checkpoint.directory / name, directory / name)
    prompt_settings = {}
    if prompt:
        export_prompt(directory, prompt, instruction, score_tokens)
        builtin_name = prompt.name if prompt.name in BUILTIN_PROMPTS else None
        prompt_settings = {"prompt": builtin_name, "instruction": instruction}
    _write_settings(
        directory,
        resolve_max_length(checkpoint, None),
        checkpoint.training_config.get("long", "max"),
        checkpoint.training_config.get("merger"),
        prompt_settings,
    )
    return StartModel(
        options.model,
        checkpoint.revision,
        checkpoint.fingerprint,
        new_head,
        read_training_queries(checkpoint.directory),
    )


def _export_classifier(checkpoint: Checkpoint, directory: Path, label: str | None, seed: int) -> bool:
    """Save a one-output transformers classifier. Return whether its head is newly initialized."""
    is_classifier = is_saved_as_classifier(checkpoint)
    with silence_transformers(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        head_settings = {} if is_classifier else {"num_labels": 1, "ignore_mismatched_sizes": True}
        tokenizer, model, report = load_classifier(checkpoint, **head_settings)
        missing_keys = (
            key for key in report["missing_keys"] if key.startswith(f"{model.base_model_prefix}.")
        )
        if key := next((key for key in sorted(missing_keys) if "pooler" not in key), None):
            raise IncompleteCheckpointError(
                f"{checkpoint.name} lacks the weight {key}. Save or download the whole model again."
            )
        new_head = not is_classifier or bool(report["missing_keys"])
        if model.config.num_labels > 1:
            _keep_one_output(
                model, 0 if new_head else find_relevant_label(checkpoint, model.config.num_labels, label)
            )
        model.config.problem_type = None
        model.save_pretrained(directory, save_original_format=False)
        tokenizer.save_pretrained(directory)
    if not new_head:
        transforms_text = checkpoint.prompt or checkpoint.read_json("sentence_bert_config.json").get(
            "do_lower_case"
        )
        for name in (*(_SENTENCE_TRANSFORMERS_FILES if transforms_text else ()), MERGER_FILE):
            _copy_if_present(checkpoint.directory / name, directory / name)
    return new_head


def _keep_one_output(model: Any, label: int) -> None:
    """Output the label's logit minus the mean of the others. With two labels, the scores are unchanged."""
    label_count = model.config.num_labels
    output_layer = [
        layer
        for layer in model.modules()
        if isinstance(layer, torch.nn.Linear) and layer.out_features == label_count
    ][-1]
    projection = torch.full((1, label_count), -1 / (label_count - 1))
    projection[0, label] = 1
    for weight in output_layer.parameters():
        weight.data = projection @ weight.data
    model.config.num_labels = 1


def export_step_zero(
    baseline_directory: Path,
    directory: Path,
    options: ModelOptions,
    training_options: TrainingOptions,
    seed: int,
) -> None:
    """Copy the exported starting model, with the `max_length`, `long` and merger that training will use."""
    model = load_model(ModelOptions(str(baseline_directory), max_length=options.max_length))
    long = get_requested_long_mode(options.long, training_options) or model.long
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(
        baseline_directory, directory, ignore=None if long == "learned" else shutil.ignore_patterns("merger")
    )
    merger = None
    if long == "learned":
        if not model.architecture:
            raise ResiftError(
                f"long='learned' does not support the architecture of {options.model}. Use --long max."
            )
        default_merger = model.merger or _DEFAULT_MERGER
        merger = Merger(
            training_options.merger or default_merger.kind,
            training_options.merger_size or default_merger.size,
        )
        if merger != model.merger:
            save_tensors(
                merger.initialize_weights(model.checkpoint, model.architecture.head, seed),
                directory / MERGER_FILE,
            )
    _write_settings(
        directory,
        model.max_length,
        long,
        {"kind": merger.kind, "size": merger.size} if merger else None,
        model.checkpoint.training_config,
    )


def copy_settings(checkpoint: Checkpoint, directory: Path) -> None:
    """Copy every file of the model except its weights and its training records."""
    for path in checkpoint.list_files(weights=False):
        if path.name != TRAINING_QUERIES_FILE:
            _copy_if_present(checkpoint.directory / path, directory / path)


def _copy_if_present(source: Path, target: Path) -> None:
    if source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def _write_settings(
    directory: Path,
    max_length: int,
    long: LongMode,
    merger: dict[str, Any] | None,
    other_settings: dict[str, Any],
) -> None:
    """Record the settings where resift, transformers and sentence-transformers each look for them."""
    raw_logits = {"activation_fn": "torch.nn.modules.linear.Identity"}
    resift_settings = {"version": FORMAT_VERSION, "max_length": max_length, "long": long, "merger": merger}
    changes: dict[str, dict[str, Any]] = {
        "config.json": {
            "resift": other_settings | resift_settings,
            "sentence_transformers": raw_logits,
            "dtype": "float32",
        },
        "tokenizer_config.json": {"model_max_length": max_length},
        "sentence_bert_config.json": {"max_seq_length": max_length},
        "config_sentence_transformers.json": raw_logits,
    }
    for name, change in changes.items():
        if (file := directory / name).is_file():
            file.write_text(
                json.dumps(convert_config(json.loads(file.read_bytes())) | change, indent=2) + "\n"
            )


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress the progress bars of transformers, and its warning about a newly initialized head."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    has_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()
