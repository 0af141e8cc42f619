"""A checkpoint, checked and ready for an engine."""

from dataclasses import dataclass, replace

import numpy as np

from resift.errors import ResiftError
from resift.inputs.prompt_encoder import PromptEncoder
from resift.inputs.prompt_windows import PromptTokenizer
from resift.inputs.prompts import Prompt
from resift.inputs.sequences import FloatArray, Padding
from resift.inputs.templates import PairTemplate
from resift.inputs.windows import PairTokenizer
from resift.models.architectures import load_architecture
from resift.models.architectures.base import Architecture
from resift.models.checkpoint import Checkpoint, CheckpointConfig
from resift.models.context_length import find_one_pass_length
from resift.models.heads import ScoreTokens, is_saved_as_classifier
from resift.models.hub import open_checkpoint
from resift.models.labels import find_relevant_label
from resift.models.merger import Merger
from resift.models.ops import Ops
from resift.models.options import MAX_WINDOWS, LongMode, ModelOptions
from resift.models.prompts import check_instruction, find_prompt, find_score_tokens
from resift.models.support import check_scoring_head, get_processing_kwargs
from resift.models.tokenizer import load_tokenizer, uses_token_types

DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    architecture: Architecture | None
    """None if only transformers can run it."""
    tokenizer: PairTokenizer | PromptTokenizer
    output_count: int | None
    """None if transformers runs the model, and takes the count from config.json."""
    label: int
    """The index of the output that means relevant."""
    long: LongMode
    merger: Merger | None
    """None unless `long` is `learned`."""
    score_tokens: ScoreTokens | None = None
    """For a language model, the tokens whose logits give the score."""

    @property
    def max_length(self) -> int:
        return self.tokenizer.max_length

    @property
    def prompt(self) -> Prompt | None:
        return self.tokenizer.prompt if isinstance(self.tokenizer, PromptTokenizer) else None

    @property
    def instruction(self) -> str | None:
        """None if the prompt has its own default, or no instruction."""
        return self.tokenizer.instruction if isinstance(self.tokenizer, PromptTokenizer) else None

    def apply_instruction(self, instruction: str | None) -> Model:
        """A copy with `instruction` in its prompt. For None, with the one that resift trained it with."""
        instruction = instruction or self.checkpoint.training_config.get("instruction")
        check_instruction(self.checkpoint.name, self.prompt, instruction)
        if isinstance(self.tokenizer, PromptTokenizer) and instruction != self.instruction:
            return replace(self, tokenizer=replace(self.tokenizer, instruction=instruction))
        return self

    def get_architecture(self) -> Architecture:
        """For the engines that run only architectures that are written against `Ops`."""
        if not self.architecture:
            raise ResiftError(
                f"Only the transformers engine can run {self.checkpoint.name} "
                f"({self.checkpoint.config.get('model_type')}). Leave the engine at auto."
            )
        return self.architecture

    def merge_windows[T](self, ops: Ops[T], pooled: T) -> T:
        """The head's outputs for each passage, from the pooled vectors of its windows."""
        assert self.merger
        return self.get_architecture().head(ops, self.merger(ops, pooled))

    def outputs_to_logits(self, outputs: FloatArray) -> FloatArray:
        """From [n, labels] to n logits: the only output, else the log-odds of the relevant label."""
        if outputs.shape[1] == 1:
            return outputs[:, 0]
        others: FloatArray = np.logaddexp.reduce(np.delete(outputs, self.label, axis=1), axis=1)
        return outputs[:, self.label] - others


def load_model(options: ModelOptions, max_windows: int = MAX_WINDOWS) -> Model:
    def check_config(config: CheckpointConfig) -> None:
        prompt = find_prompt(config, options.prompt)
        check_scoring_head(config, prompt)
        check_instruction(config.name, prompt, options.instruction)
        resolve_max_length(config, options.max_length)

    checkpoint = open_checkpoint(options.model, options.revision, check_config)
    prompt = find_prompt(checkpoint, options.prompt)
    tokenizer = load_tokenizer(checkpoint, prompt)
    score_tokens = find_score_tokens(checkpoint, prompt, tokenizer)
    architecture = load_architecture(checkpoint, score_tokens)
    output_count = 1 if score_tokens else None
    if architecture:
        output_count = checkpoint.get_shape(f"{architecture.head.layers[-1].name}.weight")[0]
    long = options.long or checkpoint.training_config.get("long", "max")

    vocab_size = tokenizer.get_vocab_size(with_added_tokens=False)
    if vocab_size > checkpoint.config.get("vocab_size", vocab_size):
        raise ResiftError(
            f"The tokenizer of {checkpoint.name} has {vocab_size} tokens, but the model has "
            f"{checkpoint.config['vocab_size']}. Save the model's own tokenizer beside it."
        )
    settings = (
        resolve_max_length(checkpoint, options.max_length),
        1 if long == "truncate" else max_windows,
        _get_padding(checkpoint, architecture),
    )
    pair_tokenizer: PairTokenizer | PromptTokenizer
    if prompt:
        pair_tokenizer = PromptTokenizer(PromptEncoder(tokenizer, prompt), prompt, *settings)
    else:
        template = PairTemplate.from_tokenizer(tokenizer, uses_token_types(checkpoint), checkpoint.prompt)
        pair_tokenizer = PairTokenizer(tokenizer, template, *settings)
    has_fixed_length = options.max_length or checkpoint.training_config.get("max_length")
    if architecture and not has_fixed_length and long != "truncate":
        one_pass_length = find_one_pass_length(
            checkpoint,
            architecture,
            range(pair_tokenizer.max_length, _get_saved_max_length(checkpoint) + 1),
            pair_tokenizer.template_token_count,
            pair_tokenizer.prefix_token_count,
        )
        pair_tokenizer = replace(pair_tokenizer, max_length=one_pass_length)
    return Model(
        checkpoint,
        architecture,
        pair_tokenizer,
        output_count,
        label=find_relevant_label(checkpoint, output_count, options.label),
        long=long,
        merger=_load_merger(checkpoint) if long == "learned" else None,
        score_tokens=score_tokens,
    ).apply_instruction(options.instruction)


def _get_padding(checkpoint: Checkpoint, architecture: Architecture | None) -> Padding:
    """transformers' decoder classifiers read the last token that is not padding. Other heads, the last."""
    pad_token_id = checkpoint.config.get("pad_token_id")
    if not isinstance(pad_token_id, int) or pad_token_id < 0:
        return Padding()
    is_classifier = len(checkpoint.modules) < 2 and is_saved_as_classifier(checkpoint)
    return Padding(pad_token_id, is_classifier and architecture is not None and architecture.is_causal)


def _load_merger(checkpoint: Checkpoint) -> Merger:
    if not (settings := checkpoint.training_config.get("merger")):
        raise ResiftError(
            f"{checkpoint.name} has no learned merger. "
            "Use long='max', or train it with `resift train --long learned`."
        )
    return Merger(settings["kind"], settings["size"])


def _get_position_limit(checkpoint: CheckpointConfig) -> int:
    config = checkpoint.config
    limit: int = config.get("max_position_embeddings") or DEFAULT_MAX_LENGTH
    if config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        limit -= config.get("pad_token_id", 1) + 1  # Their positions start after the padding id.
    return limit


def _get_saved_max_length(checkpoint: CheckpointConfig) -> int:
    """The length at which sentence-transformers truncates."""
    limit = _get_position_limit(checkpoint)
    saved_length = (
        get_processing_kwargs(checkpoint).get("max_length")
        or checkpoint.read_json("sentence_bert_config.json").get("max_seq_length")
        or checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    )
    return int(min(saved_length or limit, limit))


def resolve_max_length(checkpoint: CheckpointConfig, max_length: int | None) -> int:
    """`max_length` if it is given and fits, else what resift trained with, else the model's, up to 512."""
    limit = _get_position_limit(checkpoint)
    max_length = max_length or checkpoint.training_config.get("max_length")
    if max_length is None:
        return min(_get_saved_max_length(checkpoint), DEFAULT_MAX_LENGTH)
    if max_length > limit:
        raise ResiftError(
            f"max_length={max_length} is over the limit of {checkpoint.name}, which is {limit} tokens. "
            "Longer passages are read in windows, so you can leave it out."
        )
    return max_length
