"""A checkpoint's tokenizer, configured so that input text never produces special tokens."""

import re

from tokenizers import BertWordPieceTokenizer, Regex, Tokenizer, models, normalizers, pre_tokenizers

from resift.errors import ResiftError, require_extra
from resift.inputs.prompts import BOUNDARY, Prompt
from resift.models.checkpoint import Checkpoint, IncompleteCheckpointError

_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
"""transformers runs their tokenizer.json unchanged."""
_CLASSES_WITHOUT_TOKEN_TYPES = (
    *_GENERIC_CLASSES,
    "AlbertTokenizer",
    "CamembertTokenizer",
    "DistilBertTokenizer",
    "MPNetTokenizer",
    "RobertaTokenizer",
    "XLMRobertaTokenizer",
)


def load_tokenizer(checkpoint: Checkpoint, prompt: Prompt | None = None) -> Tokenizer:
    """It neither pads nor truncates, and reads `[SEP]` or `</s>` in a text as ordinary characters."""
    tokenizer = _read_tokenizer(checkpoint)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    if prompt:
        _mark_control_tokens(tokenizer, prompt)
    if special_tokens := _list_reachable_special_tokens(tokenizer):
        # Split each after its first character, so that the model cannot find it in its vocabulary.
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in special_tokens)
        steps = [tokenizer.pre_tokenizer, pre_tokenizers.Split(Regex(pattern), "isolated")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    normalizer = tokenizer.normalizer
    if (
        isinstance(normalizer, normalizers.BertNormalizer)
        and _get_tokenizer_class(checkpoint) not in _GENERIC_CLASSES
    ):
        # In transformers, tokenizer_config.json overrides tokenizer.json.
        config = checkpoint.read_json("tokenizer_config.json")
        normalizer.lowercase = config.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = config.get("strip_accents", normalizer.strip_accents)
        normalizer.handle_chinese_chars = config.get(
            "tokenize_chinese_chars", normalizer.handle_chinese_chars
        )
    if checkpoint.read_json("sentence_bert_config.json").get("do_lower_case"):
        steps = [normalizers.Lowercase(), normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return tokenizer


def _mark_control_tokens(tokenizer: Tokenizer, prompt: Prompt) -> None:
    """Make special the tags, such as `<think>`, that chat models add without marking them so.

    An added tag that is also in the model's own vocabulary, such as Gemma's `<table>`, is ordinary text
    unless the prompt uses it.
    """
    fixed_text = BOUNDARY.join(prompt.fixed_texts)
    tags = [
        token
        for token in tokenizer.get_added_tokens_decoder().values()
        if not token.special
        and re.fullmatch(r"<.+>|\[.+\]", token.content)
        and (token.content in fixed_text or tokenizer.model.token_to_id(token.content) is None)
    ]
    for token in tags:
        token.special = True
    tokenizer.add_special_tokens(tags)


def _list_reachable_special_tokens(tokenizer: Tokenizer) -> list[str]:
    """The special tokens that the model could produce from text: Unigram pieces, or results of BPE merges."""
    tokens = {
        token_id: token.content
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if token.special
    }
    if isinstance(tokenizer.model, models.Unigram):
        return list(tokens.values())
    if not isinstance(tokenizer.model, models.BPE):
        return []
    # The digit keeps a prefix space, which some tokenizers add, from merging with the token.
    return [
        text
        for token_id, text in tokens.items()
        if token_id in tokenizer.encode(f"0{text}", add_special_tokens=False).ids
        and text != tokenizer.model.unk_token
    ]


def uses_token_types(checkpoint: Checkpoint) -> bool:
    """Whether transformers passes `token_type_ids` to the model. If not, every token has type 0."""
    if checkpoint.config.get("type_vocab_size", 2) <= 1:
        return False
    if input_names := checkpoint.read_json("tokenizer_config.json").get("model_input_names"):
        return "token_type_ids" in input_names
    return _get_tokenizer_class(checkpoint) not in _CLASSES_WITHOUT_TOKEN_TYPES


def _get_tokenizer_class(checkpoint: Checkpoint) -> str:
    name = checkpoint.read_json("tokenizer_config.json").get("tokenizer_class")
    return str(name or checkpoint.config.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")


def _read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    directory = checkpoint.directory
    if not any(any(directory.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model")):
        raise IncompleteCheckpointError(
            f"{checkpoint.name} has no tokenizer. Save it in the same directory as the weights."
        )
    with require_extra("torch", f"{checkpoint.name} has no tokenizer.json, so it"):
        try:
            if (directory / "tokenizer.json").is_file():
                return Tokenizer.from_file(str(directory / "tokenizer.json"))
            if (directory / "vocab.txt").is_file() and re.match(
                "(Bert|DistilBert|Electra)Tokenizer", _get_tokenizer_class(checkpoint)
            ):
                return Tokenizer.from_str(BertWordPieceTokenizer(str(directory / "vocab.txt")).to_str())
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(directory, trust_remote_code=False).backend_tokenizer
        except ModuleNotFoundError:
            raise
        except Exception as error:  # tokenizers raises no narrower type.
            raise ResiftError(
                f"The tokenizer in {directory} is damaged, or is not one that the tokenizers library runs "
                f"({error!r:.200}). Save it again as tokenizer.json."
            ) from error
