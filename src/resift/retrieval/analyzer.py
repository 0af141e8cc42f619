"""Text analysis for BM25: normalization, tokenization, stop words and stemming."""

import re
import unicodedata

from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

from resift.text import replace_surrogates

_STOP_WORD_LANGUAGES = {
    "da": "danish", "de": "german", "en": "english", "es": "spanish", "fi": "finnish", "fr": "french",
    "hu": "hungarian", "it": "italian", "nl": "dutch", "no": "norwegian", "pt": "portuguese",
    "ru": "russian", "sv": "swedish",
}  # fmt: skip
_STEMMER_LANGUAGES = _STOP_WORD_LANGUAGES | {
    "ar": "arabic", "el": "greek", "ro": "romanian", "ta": "tamil", "tr": "turkish",
}  # fmt: skip
_DOTLESS_I_LANGUAGES = ("tr", "az")

# Thai, Lao, Burmese, Khmer, kana, Han and Hangul: scripts whose words do not end at a space.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\U00020000-\U000323af]+"
)
# The soft hyphen, zero-width characters, direction marks and variation selectors.
_INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]"
)


def build_analyzers(language: str) -> dict[str, TextAnalyzer]:
    """The analyzer of each indexed field. A passage's score is the mean over the fields.

    Removing accents makes `ecole` match `école`, but stemmers need them and they distinguish words. So
    every language except English is also indexed with its accents, and an exact match scores higher.
    """
    analyzers = {"folded": _build_analyzer(language, fold_accents=True)}
    if language != "en":
        analyzers["accented"] = _build_analyzer(language, fold_accents=False)
    return analyzers


def prepare_text(text: str, language: str) -> str:
    """Text for the analyzers: normalized, with unspaced scripts split into characters and bigrams."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", replace_surrogates(text)))
        # Unicode's default lower case of the dotted capital I is i and a combining dot.
        text = text.replace("\u0130", "i").replace("i\u0307", "i")
        text = _UNSPACED.sub(_split_into_ngrams, text)
    return text.replace("I", "\u0131") if language in _DOTLESS_I_LANGUAGES else text


def _build_analyzer(language: str, fold_accents: bool) -> TextAnalyzer:
    """Tokenize and lowercase. Also remove stop words and stem, if tantivy supports the language."""
    # The simple tokenizer is faster, but it breaks words at the combining marks of Indic scripts.
    tokenizer = Tokenizer.simple() if language == "en" else Tokenizer.regex(r"[\p{L}\p{M}\p{N}]+")
    builder = TextAnalyzerBuilder(tokenizer).filter(Filter.remove_long(80)).filter(Filter.lowercase())
    if language in _STOP_WORD_LANGUAGES:
        builder = builder.filter(Filter.stopword(_STEMMER_LANGUAGES[language]))
    if fold_accents:
        builder = builder.filter(Filter.ascii_fold())
    if language in _STEMMER_LANGUAGES:
        builder = builder.filter(Filter.stemmer(_STEMMER_LANGUAGES[language]))
    return builder.build()


def _split_into_ngrams(match: re.Match[str]) -> str:
    text = match[0]
    return " ".join(["", *text, *(text[start : start + 2] for start in range(len(text) - 1)), ""])
