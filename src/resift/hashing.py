"""Hashes that are the same in every process and release."""

import hashlib
import json
from pathlib import Path


def stable_hash(*parts: object) -> str:
    """32 hexadecimal digits that identify `parts`. Stored splits, samples and trial names depend on them."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def hash_text(text: str) -> str:
    """16 hexadecimal digits that identify `text`. Stored passage ids and training queries depend on them."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def hash_file(path: Path) -> bytes:
    """The SHA-256 digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
