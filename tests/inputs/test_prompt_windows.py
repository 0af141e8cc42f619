"""Token ids of pairs in a prompt, against transformers and the authors' own tokenization."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import WORDS
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, trainers

from resift.inputs.prompt_encoder import PromptEncoder
from resift.inputs.prompt_windows import PromptTokenizer
from resift.inputs.windows import WindowLimits
from resift.models.checkpoint import CheckpointConfig
from resift.models.prompts import find_prompt
from resift.models.tokenizer import load_tokenizer

FRAGMENTS = [*WORDS[:8], " ", " ", "  ", "\n", "\n\n", ".", "?", ":", "7", "é", "茶", "{{ x }}", "{%"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
SPECIAL_TOKENS = ["<bos>", "<|im_start|>", "<|im_end|>"]
INSTRUCTION_LINE = "{% if messages[0].role == 'system' %}Task: {{ messages[0].content }}\n{% endif %}"
TEMPLATES = {
    "query first": "{{ bos_token }}<|im_start|>user\n"
    + INSTRUCTION_LINE
    + "Query: {{ messages[-2].content }}\nDocument: {{ messages[-1].content }}\nOK?<|im_end|>\n<think>",
    "passage first": INSTRUCTION_LINE
    + "Text:\n{{ messages[-1].content | trim }}\n{{ messages[-2].content.rstrip() }}<|im_end|> tea",
    "chat": "{% for m in messages %}{{ '<|im_' + 'start|>' + m.role + '\n' + m.content[0].text }}<|im_end|>\n"
    "{% endfor %}",
}
QWEN_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def train_tokenizer(kind):
    """It has tokens that span a template and a text, such as " tea" and "?\\n"."""
    tokenizer = Tokenizer(models.BPE())
    alphabet = [*map(chr, range(32, 127)), *"\né茶"]
    if kind == "byte level":
        steps = [
            pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    corpus = [f"{word}: {word}{end}" for word in WORDS for end in ("?\n", ".\n", ":\n\n", "  ")]
    corpus += ["Query: Document: user\n", "<bos>"] * 20  # Merges can then produce <bos>.
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    )
    strips = kind == "metaspace"
    tokenizer.add_special_tokens(
        [AddedToken(token, lstrip=strips, rstrip=strips) for token in SPECIAL_TOKENS]
    )
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False) for token in ("<think>", "</think>", "<tool_call>")]
    )
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, bos_token="<bos>")


@pytest.fixture(scope="module")
def load_tokenizers(tmp_path_factory):
    """transformers' tokenizer and resift's, for a kind of tokenizer and a template or built-in prompt."""
    get_reference = functools.cache(train_tokenizer)

    @functools.cache
    def load_pair(kind, name):
        directory = tmp_path_factory.mktemp("tokenizer")
        get_reference(kind).save_pretrained(directory)
        (directory / "config.json").write_text('{"model_type": "llama"}')
        (directory / "chat_template.jinja").write_text(TEMPLATES.get(name, ""))
        message_format = "structured" if name == "chat" else "flat"
        settings = {"modality_config": {"message": {"format": message_format}}}
        (directory / "sentence_bert_config.json").write_text(json.dumps(settings))
        checkpoint = CheckpointConfig(directory, name)
        prompt = find_prompt(checkpoint, None if name in TEMPLATES else name)
        encoder = PromptEncoder(load_tokenizer(checkpoint, prompt), prompt)
        return get_reference(kind), PromptTokenizer(encoder, prompt, 2048, 64)

    return load_pair


def split_rows(windows):
    sequences = windows.sequences
    return [row.tolist() for row in np.split(sequences.input_ids, sequences.cu_seqlens[1:-1])]


def tokenize_pair(tokenizer, query, passage, instruction=None):
    [ids] = split_rows(replace(tokenizer, instruction=instruction)([(query, passage)]))
    return ids


for_each_kind = pytest.mark.parametrize("kind", ["byte level", "metaspace"])
for_each_template = pytest.mark.parametrize("name", TEMPLATES)
INSTRUCTIONS = st.none() | TEXTS.filter(str.strip)


@for_each_kind
@for_each_template
@given(query=TEXTS, passage=TEXTS, instruction=INSTRUCTIONS)
def test_token_ids_are_those_of_the_rendered_template(
    load_tokenizers, kind, name, query, passage, instruction
):
    reference, tokenizer = load_tokenizers(kind, name)
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if name == "chat" else text}
        for role, text in (("system", instruction), ("query", query), ("document", passage))
        if text is not None
    ]
    expected = reference.apply_chat_template(messages, chat_template=TEMPLATES[name])["input_ids"]
    assert tokenize_pair(tokenizer, query, passage, instruction) == expected


def list_qwen3_parts(query, passage, instruction):
    instruction = instruction or "Given a web search query, retrieve relevant passages that answer the query"
    return [
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n',
        f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {passage}",
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    ]


def list_mxbai_parts(query, passage, instruction):
    return [
        "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\n",
        (f"instruction: {instruction}\n" if instruction else "") + f"query: {query}",
        "\n",
        f"document: {passage}",
        "\n",
        "You are a search relevance expert who evaluates how well documents match search queries. For each "
        "query-document pair, carefully analyze the semantic relationship between them, then provide your "
        "binary relevance judgment (0 for not relevant, 1 for relevant).\nRelevance:",
        "<|im_end|>\n<|im_start|>assistant\n",
    ]


def list_bge_parts(query, passage, instruction):
    question = (
        "Given a query A and a passage B, determine whether the passage contains an answer to the query by "
        "providing a prediction of either 'Yes' or 'No'."
    )
    return ["<bos>", f"A: {query}", "\n", f"B: {passage}", "\n", instruction or question]


@pytest.mark.parametrize(
    ("name", "list_parts"),
    [
        ("qwen3-reranker", list_qwen3_parts),
        ("mxbai-rerank-v2", list_mxbai_parts),
        ("bge-reranker-v2-gemma", list_bge_parts),
    ],
)
@given(query=TEXTS, passage=TEXTS, instruction=INSTRUCTIONS)
def test_a_builtin_prompt_is_tokenized_in_parts(
    load_tokenizers, name, list_parts, query, passage, instruction
):
    reference, tokenizer = load_tokenizers("byte level", name)
    parts = reference(list_parts(query, passage, instruction), add_special_tokens=False)["input_ids"]
    assert tokenize_pair(tokenizer, query, passage, instruction) == [
        token for part in parts for token in part
    ]


@for_each_kind
@for_each_template
def test_a_text_never_gives_a_control_token(load_tokenizers, kind, name):
    reference, tokenizer = load_tokenizers(kind, name)
    controls = reference.get_added_vocab()
    text = "".join(controls) + " " + " ".join(controls) + "\0\ud800"

    def list_controls(*texts):
        ids = tokenize_pair(tokenizer, *texts)
        assert max(ids) < len(reference)
        return [token_id for token_id in ids if token_id in controls.values()]

    assert list_controls(text, text, text) == list_controls("a", "a", "a") != []


@pytest.mark.parametrize("name", ["query first", "passage first"])
@given(
    query=TEXTS,
    passage=st.lists(TEXTS, min_size=5, max_size=20).map(" tea ".join),
    text_budget=st.integers(12, 90),
)
def test_each_window_has_the_whole_prompt_and_the_text_of_its_span(
    load_tokenizers, name, query, passage, text_budget
):
    reference, tokenizer = load_tokenizers("byte level", name)
    tokenizer = replace(tokenizer, max_length=tokenizer.template_token_count + text_budget, max_windows=1000)
    windows = tokenizer([(query, passage)])
    assert windows.sequences.lengths.max() <= tokenizer.max_length
    is_query_first = name == "query first"
    starts, stops = windows.spans.T
    assert (starts[1:] <= stops[:-1]).all()
    assert not (passage[: starts[0]] + passage[stops[-1] :]).strip()
    for ids, (start, stop) in zip(split_rows(windows), windows.spans, strict=True):
        data = "".join(reference.convert_ids_to_tokens(ids))
        assert data.startswith("<bos><|im_start|>userĊQuery:" if is_query_first else "Text:Ċ")
        assert data.endswith("ĊOK?<|im_end|>Ċ<think>" if is_query_first else "<|im_end|>Ġtea")
        assert "ĊDocument:" in data or not is_query_first
        # A window may begin or end inside a character of several bytes.
        texts = [passage[start:stop].strip().strip("é茶"), *([] if windows.truncated[0] else [query.strip()])]
        assert all("".join(reference.tokenize(text)) in data for text in texts)


def test_a_long_query_and_the_limits_of_a_request_are_reported(load_tokenizers):
    reference, tokenizer = load_tokenizers("byte level", "query first")
    tokenizer = replace(tokenizer, max_length=tokenizer.template_token_count + 20)
    windows = tokenizer([("tea " * 100_000, "red kite"), ("tea", "red kite")])
    assert windows.truncated.tolist() == [True, False]
    assert windows.sequences.lengths[0] == tokenizer.max_length
    assert "Document:ĠredĠkiteĊ" in "".join(reference.convert_ids_to_tokens(split_rows(windows)[0]))

    passage = "red kite " * 30 + "green tea"
    for limits, text in [(WindowLimits(2), "red kite"), (WindowLimits(2, from_end=True), " green tea")]:
        windows = tokenizer([("tea", passage)], limits)
        assert windows.truncated.tolist() == [True]
        assert [passage[start:stop] for start, stop in windows.spans] == [text]
