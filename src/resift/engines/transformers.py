"""Running any sequence classifier or causal language model through transformers."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from resift.engines.torch.engine import BatchedEngine
from resift.errors import ResiftError
from resift.inputs.batching import batch_by_length
from resift.inputs.sequences import IntArray, PackedSequences
from resift.models.checkpoint import Checkpoint
from resift.models.heads import ScoreTokens, raise_missing_head
from resift.models.loading import Model


def load_classifier(
    checkpoint: Checkpoint, auto_class: Any = AutoModelForSequenceClassification, **settings: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """transformers' tokenizer, its fp32 model, and its report of missing and unused weights."""
    try:
        with _open_standard_layout(checkpoint) as directory:
            tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
            model, report = auto_class.from_pretrained(
                directory,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                **settings,
            )
    except (ValueError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ResiftError(f"transformers cannot load {checkpoint.name}: {cause}") from error
    return tokenizer, model, report


@contextmanager
def _open_standard_layout(checkpoint: Checkpoint) -> Iterator[Path]:
    """The checkpoint's directory, or a temporary copy with the converted settings and weight names."""
    if not checkpoint.is_converted:
        yield checkpoint.directory
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        directory = Path(name)
        checkpoint.save_weights(directory, {})
        for file in checkpoint.list_files(weights=False):
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.directory / file, directory / file)
        (directory / "config.json").write_text(json.dumps(checkpoint.config))
        yield directory


class TransformersEngine(BatchedEngine):
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(model, device)
        checkpoint = model.checkpoint
        if model.merger:
            raise ResiftError(
                f"transformers cannot run the merger of {checkpoint.name}. Leave the engine at auto."
            )
        if len(checkpoint.modules) > 1 and not model.score_tokens:
            raise ResiftError(
                f"{checkpoint.name} keeps its head in modules, which only native families can run."
            )
        auto_class = AutoModelForCausalLM if model.score_tokens else AutoModelForSequenceClassification
        tokenizer, self.module, report = load_classifier(checkpoint, auto_class)
        if unused := sorted(
            key for key in report["unexpected_keys"] if ".layer" in key and "head" not in key
        ):
            raise ResiftError(
                f"transformers would run {checkpoint.name} without its weight {unused[0]}, so not as trained."
            )
        if report["missing_keys"]:
            raise_missing_head(checkpoint)
        self.module.to(device).eval()
        for weight in self.module.base_model.parameters():  # Not its buffers: rotary frequencies need fp32.
            weight.data = weight.data.to(dtype)
        # The head stays in fp32, because half-precision logits would tie.
        for part in self.module.children():
            if part is not self.module.base_model:
                part.register_forward_pre_hook(lambda _, inputs: tuple(x.float() for x in inputs))
        self._uses_token_types = "token_type_ids" in tokenizer.model_input_names and not model.score_tokens
        self._pads_left = tokenizer.padding_side == "left" and not model.score_tokens
        self._pad_token_id = getattr(self.module.config, "pad_token_id", None)
        if model.score_tokens:
            _restrict_vocabulary(self.module.get_output_embeddings(), model.score_tokens, checkpoint.name)
            self.module.config.use_cache = False
            self._pad_token_id = 0  # Any token will do: no earlier token attends to padding on the right.
        self._batch_tokens //= 4  # Padded attention may hold every score in memory.

    def _make_batches(self, sequences: PackedSequences) -> list[IntArray]:
        # Without a padding id, a model cannot find the end of a sequence in a batch. Padding on the left
        # would shift absolute positions.
        max_tokens = 1 if self._pad_token_id is None else self._batch_tokens
        return list(batch_by_length(sequences.lengths, max_tokens, equal_lengths=self._pads_left))

    def _run_batch(self, sequences: PackedSequences) -> Tensor:
        arrays = sequences.to_padded(self._pad_token_id or 0)
        input_ids, token_type_ids, mask = (torch.from_numpy(x).to(self._device, torch.int64) for x in arrays)
        extra_inputs = {"token_type_ids": token_type_ids} if self._uses_token_types else {}
        logits: Tensor = self.module(input_ids=input_ids, attention_mask=mask, **extra_inputs).logits
        if self.model.score_tokens:
            last_logits = logits[torch.arange(len(logits), device=self._device), mask.sum(1) - 1]
            logits = last_logits[:, :1] - last_logits[:, 1:].sum(1, keepdim=True)
        return logits.float()


def _restrict_vocabulary(head: Any, tokens: ScoreTokens, model_name: str) -> None:
    """Make a language model's `head` compute only the logits of `tokens`, in fp32.

    The model's own code still runs after it, such as Gemma 2's soft cap.
    """
    rows = list(tokens.select_rows(len(head.weight), model_name))

    def compute_logits(hidden_states: Tensor) -> Tensor:
        bias = None if head.bias is None else head.bias[rows].float()
        return torch.nn.functional.linear(hidden_states.float(), head.weight[rows].float(), bias)

    head.forward = compute_logits
