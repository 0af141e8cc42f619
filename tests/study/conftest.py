import pytest
import transformers
from tiny import save_tiny_model
from toy import save_toy_collection

from resift.engines import registry


@pytest.fixture(scope="module", autouse=True)
def use_torch_engine():
    """Compiling each tiny model for OpenVINO takes half of a trial. tests/formats runs the default engine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_list_auto_engines", lambda *arguments: ["torch"])
        yield


@pytest.fixture(scope="session")
def start_model(tmp_path_factory):
    """A random one-layer BERT without a head."""
    directory = tmp_path_factory.mktemp("start-model")
    return save_tiny_model(directory, "bert", transformers.AutoModel, noise=0.05, num_hidden_layers=1)


@pytest.fixture(scope="session")
def spec(start_model, tmp_path_factory):
    """Three arms. The first truncates the word that marks a relevant passage; the others are identical."""
    data = save_toy_collection(tmp_path_factory.mktemp("data"), {"train": 40, "dev": 12, "test": 30})
    options = {
        "model": str(start_model),
        "learning_rate": 5e-3,
        "epochs": 6,
        "validate_every": 60,
        "num_negatives": 3,
        "max_rank": 8,
        "depth": 8,
        "long": "truncate",
    }
    arms = [
        {"name": "short", "max_length": 14, "epochs": 2},
        {"name": "<b>whole</b>", "max_length": 32},
        {"name": "=duplicate", "max_length": 32},
    ]
    return {"data": str(data), "options": options, "arms": arms}
