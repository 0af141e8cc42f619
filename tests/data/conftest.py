import gzip

import pytest


@pytest.fixture
def write_files(tmp_path):
    """Write {name: text or bytes} to a temporary directory, gzipped for `.gz`, and return the directory."""

    def write_files(files):
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path

    return write_files
