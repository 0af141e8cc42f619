"""The prompts of re-rankers whose checkpoints do not contain them."""

import re
from typing import NamedTuple

from resift.inputs.prompts import BOUNDARY, Layout, Prompt, Slot

_INSTRUCTION = Slot("instruction")
_QUERY = Slot("query")
_PASSAGE = Slot("passage")
_NEWLINE = f"{BOUNDARY}\n{BOUNDARY}"


class BuiltinPrompt(NamedTuple):
    prompt: Prompt
    score_tokens: tuple[str, ...]
    """The token that means relevant, then the one that means irrelevant if the score subtracts it."""
    model_type: str
    name_pattern: str


def _make_qwen3_layout(instruction: str | Slot) -> Layout:
    """From the model card of Qwen/Qwen3-Reranker-0.6B."""
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        f"{BOUNDARY}<Instruct>: ",
        instruction,
        "\n<Query>: ",
        _QUERY,
        "\n<Document>: ",
        _PASSAGE,
        f"{BOUNDARY}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    )


def _make_mxbai_layout(*instruction_line: str | Slot) -> Layout:
    """From `MxbaiRerankV2` in mixedbread-ai/mxbai-rerank."""
    return (
        "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n"
        f"<|im_start|>user\n{BOUNDARY}",
        *instruction_line,
        "query: ",
        _QUERY,
        f"{_NEWLINE}document: ",
        _PASSAGE,
        f"{_NEWLINE}You are a search relevance expert who evaluates how well documents match search queries. "
        "For each query-document pair, carefully analyze the semantic relationship between them, then "
        "provide your binary relevance judgment (0 for not relevant, 1 for relevant).\nRelevance:"
        f"{BOUNDARY}<|im_end|>\n<|im_start|>assistant\n",
    )


def _make_bge_layout(instruction: str | Slot) -> Layout:
    """From `BaseLLMReranker` in FlagOpen/FlagEmbedding."""
    return "<bos>A: ", _QUERY, f"{_NEWLINE}B: ", _PASSAGE, _NEWLINE, instruction


_BUILTINS = (
    BuiltinPrompt(
        Prompt(
            "qwen3-reranker",
            _make_qwen3_layout("Given a web search query, retrieve relevant passages that answer the query"),
            _make_qwen3_layout(_INSTRUCTION),
        ),
        ("yes", "no"),
        "qwen3",
        "qwen3-reranker",
    ),
    BuiltinPrompt(
        Prompt(
            "mxbai-rerank-v2", _make_mxbai_layout(), _make_mxbai_layout("instruction: ", _INSTRUCTION, "\n")
        ),
        ("1", "0"),
        "qwen2",
        "mxbai-rerank-(base|large)-v2",
    ),
    BuiltinPrompt(
        Prompt(
            "bge-reranker-v2-gemma",
            _make_bge_layout(
                "Given a query A and a passage B, determine whether the passage contains an answer to the "
                "query by providing a prediction of either 'Yes' or 'No'."
            ),
            _make_bge_layout(_INSTRUCTION),
        ),
        ("Yes",),
        "gemma",
        "bge-reranker-v2-gemma",
    ),
)
BUILTIN_PROMPTS = {builtin.prompt.name: builtin for builtin in _BUILTINS}


def match_builtin_prompt(model_name: str, model_type: str | None) -> BuiltinPrompt | None:
    """These checkpoints have the settings of their base chat models, so only the name identifies them."""
    name = model_name.lower().replace("_", "-")
    matches = (builtin for builtin in _BUILTINS if re.search(builtin.name_pattern, name))
    return next((builtin for builtin in matches if builtin.model_type == model_type), None)
