import pytest
from dask_cluster import start_cluster
from toy import save_toy_collection

import resift
from resift.models.options import ModelOptions


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory, fork_server):
    """It does not outlive the module, because an idle cluster uses about 5% of a core."""
    with start_cluster(tmp_path_factory, fork_server) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """With two workers, also after a test that killed one."""
    if missing_count := 2 - len(running_cluster.workers):
        running_cluster.add_workers(missing_count)
    return running_cluster


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Enough pairs for five chunks or more."""
    return save_toy_collection(tmp_path_factory.mktemp("data"), {"test": 16}, words=40)


@pytest.fixture(scope="session")
def local_result(data, tiny_model):
    return resift.run(data, model=ModelOptions(str(tiny_model), precision="fp32"))


@pytest.fixture(scope="session")
def expected(local_result):
    return {query: pytest.approx(hits, abs=1e-4) for query, hits in local_result.run.items()}
