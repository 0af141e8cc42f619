import compileall
import gc
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from fork_server import start_fork_server
from hypothesis import settings
from hypothesis.internal.conjecture import providers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# Hypothesis draws the constants of each imported local module, so examples would depend on earlier tests.
providers.is_local_module_file = lambda path: False

# Two test processes fill both cores, so a second thread in a numeric library would only spin.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}

# For subprocesses, pytest-xdist's workers included: huge pages avoid most page faults in loading a model.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")

# Triton reads this when it is first imported, which PyTorch may do.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

# A background job ignores SIGINT. Subprocesses would inherit that, and the Ctrl-C tests would fail.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
SLOW_DIRECTORIES = ("docs", "cluster", "training", "cascade")
"""Their tests run first, so that no long test keeps one worker busy after the other has finished."""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # With PYTHONDONTWRITEBYTECODE set, every subprocess would compile the package again.
    compileall.compile_dir(ROOT / "src", quiet=2)
    # Collection imports the libraries. Their millions of objects live until exit, so no GC need visit them.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    # Hypothesis looks for references with gc.get_referrers, which omits frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def pytest_unconfigure():
    gc.unfreeze()  # nanobind reports frozen objects as leaks.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in SLOW_DIRECTORIES)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers compile each kernel and check each model once.
        for kind in ("kernels", "precision"):
            (directory := tmp_path_factory.getbasetemp().parent / kind).mkdir(exist_ok=True)
            (cache / kind).symlink_to(directory)
    os.environ["RESIFT_CACHE"] = str(cache)
    os.environ["RESIFT_DATA"] = str(tmp_path_factory.mktemp("user-data"))


@pytest.fixture(scope="session")
def skip_or_fail():
    """Skips a test whose data or model is absent. In CI that is a failure."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def shared(skip_or_fail):
    """The directory of public judged data, which is kept beside the checkout."""
    if not SHARED.is_dir():
        skip_or_fail(f"{SHARED} is absent")
    return SHARED


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in a subprocess."""

    def run_command(*args, **kwargs):
        command = [sys.executable, "-m", "resift", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **kwargs)

    return run_command


@pytest.fixture(scope="session")
def fork_server():
    """Starts subprocesses that need torch, transformers or scipy without importing those again."""
    with start_fork_server() as server:
        yield server


@pytest.fixture(scope="session")
def hub(skip_or_fail):
    """Downloads a public model unless it is cached, and returns its directory."""
    from resift.errors import ResiftError
    from resift.models.hub import open_checkpoint

    def download_model(name):
        try:
            return open_checkpoint(name, None).directory
        except ResiftError as error:
            skip_or_fail(str(error))

    return download_model


@pytest.fixture(scope="session")
def minilm(hub):
    from resift.models.options import DEFAULT_MODEL

    hub(DEFAULT_MODEL)
    return DEFAULT_MODEL


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a tiny random BERT re-ranker."""
    from tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"), "bert")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The directory of a tiny random BERT with no head."""
    import transformers
    from tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("encoder"), "bert", transformers.AutoModel, noise=0.05)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    from toy import save_toy_collection

    return save_toy_collection(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def browser(skip_or_fail):
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_or_fail("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()
