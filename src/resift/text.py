"""The one rule for lone surrogates, which JSON and Python strings can hold and UTF-8 cannot encode.

Text is stored and hashed unchanged. It goes through `replace_surrogates` before it reaches a consumer that
requires valid Unicode: a tokenizer, the BM25 analyzer or a CSV file.
"""


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with a question mark, which preserves character offsets."""
    return text if text.isascii() else text.encode(errors="replace").decode()
