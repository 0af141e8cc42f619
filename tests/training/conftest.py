import pytest

import resift

DEFAULT_OPTIONS = {"learning_rate": 3e-3, "num_negatives": 3, "max_rank": 8, "dev_depth": 8, "batch_size": 4}


@pytest.fixture(scope="session")
def train_tiny(toy, encoder):
    """`resift.train`, by default with the tiny encoder and the toy collection."""

    def train(output, data=toy, **options):
        return resift.train(data, output, **{"model": encoder, **DEFAULT_OPTIONS, **options})

    return train


@pytest.fixture(scope="session")
def trained(train_tiny, tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("trained") / "model", epochs=8, patience=8, max_length=40)
