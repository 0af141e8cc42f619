"""Which prompt a checkpoint reads pairs in. It needs only settings files, and no weights."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from resift.errors import ResiftError
from resift.inputs.prompts import Prompt
from resift.models.builtin_prompts import BUILTIN_PROMPTS, match_builtin_prompt
from resift.models.chat_template import load_template_prompt, read_template_source
from resift.models.checkpoint import CheckpointConfig
from resift.models.heads import ScoreTokens, is_saved_as_classifier, read_score_tokens

PROMPT_REMEDY = f"set prompt= or --prompt to one of: {', '.join(BUILTIN_PROMPTS)}"


def find_prompt(checkpoint: CheckpointConfig, name: str | None = None) -> Prompt | None:
    """The built-in prompt `name`, else the checkpoint's own. None if the model reads plain pairs."""
    if name := name or checkpoint.training_config.get("prompt"):
        if name not in BUILTIN_PROMPTS:
            raise ResiftError(f"{checkpoint.name} has the unknown prompt {name!r}. Upgrade resift.")
        return BUILTIN_PROMPTS[name].prompt
    # As in sentence-transformers, `modality_config` takes precedence over the presence of a template.
    if modalities := checkpoint.read_json("sentence_bert_config.json").get("modality_config"):
        return load_template_prompt(checkpoint) if "message" in modalities else None
    # resift records the prompt that it trains with, whatever template the starting model's tokenizer has.
    if checkpoint.training_config:
        return None
    source = read_template_source(checkpoint) or ""
    has_head = is_saved_as_classifier(checkpoint) or read_score_tokens(checkpoint)
    if has_head and all(re.search(f"""["']{role}["']""", source) for role in ("query", "document")):
        return load_template_prompt(checkpoint)
    if builtin := match_builtin_prompt(get_short_name(checkpoint.name), checkpoint.config.get("model_type")):
        return builtin.prompt
    if has_head and source:
        raise ResiftError(
            f"{checkpoint.name} has a chat template that is not written for a query and a document, so its "
            f"prompt is unknown. If it has a built-in one, {PROMPT_REMEDY}. If it was trained on plain "
            "pairs, remove chat_template.jinja and chat_template in tokenizer_config.json from a copy of it."
        )
    return None


def get_short_name(model: str) -> str:
    """A hub name without its owner, or a directory's own name. For a hub snapshot, its repository's."""
    path = Path(model).absolute()
    return path.parents[1].name if path.match("models--*/snapshots/*") else path.name


def is_scored_by_builtin_prompt(checkpoint: CheckpointConfig, prompt: Prompt | None) -> bool:
    """Whether it is a `*ForCausalLM` with no head modules, whose answer tokens `prompt` gives."""
    architecture: str = (checkpoint.config.get("architectures") or [""])[0]
    is_language_model = architecture.endswith("ForCausalLM") and len(checkpoint.modules) < 2
    return is_language_model and prompt is not None and prompt.name in BUILTIN_PROMPTS


def find_score_tokens(
    checkpoint: CheckpointConfig, prompt: Prompt | None, tokenizer: Tokenizer
) -> ScoreTokens | None:
    """The tokens whose logits are a language model's score. None if the model has another head."""
    if not (prompt and is_scored_by_builtin_prompt(checkpoint, prompt)):
        return read_score_tokens(checkpoint)
    tokens = BUILTIN_PROMPTS[prompt.name].score_tokens
    token_ids = [tokenizer.token_to_id(token) for token in tokens]
    if None in token_ids:
        raise ResiftError(
            f"prompt={prompt.name!r} scores by the token {tokens[token_ids.index(None)]!r}, which the "
            f"tokenizer of {checkpoint.name} lacks. Use the prompt that the model was trained with."
        )
    return ScoreTokens(*token_ids)


def check_instruction(model: str, prompt: Prompt | None, instruction: str | None) -> None:
    if instruction and not (prompt and prompt.instruction_layout):
        raise ResiftError(
            f"{model} has no slot for an instruction in its input, so instruction={instruction[:60]!r} "
            "would have no effect. Omit it, or use a model that takes one, such as Qwen3-Reranker."
        )
