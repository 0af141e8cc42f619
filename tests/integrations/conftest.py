import os

import pytest

from resift import Reranker

# Before the frameworks are imported, here or in an example's process.
os.environ.update(HAYSTACK_TELEMETRY_ENABLED="False", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")


@pytest.fixture(scope="session")
def reranker(tiny_model):
    return Reranker(tiny_model, precision="fp32")


@pytest.fixture(scope="session")
def adapter_kwargs(tiny_model):
    """The arguments with which an adapter loads the same model as `reranker`."""
    return {"model": str(tiny_model), "options": {"precision": "fp32"}}
