"""A Reranker in a real process: forks, interrupts, exits and restrictions."""

import ctypes
import sys

import numpy as np
import pytest

from resift import Reranker

SETUP = """
import os, signal, sys, threading, time
from resift import Reranker
reranker = Reranker(sys.argv[1], engine=sys.argv[2], precision="fp32", threads=2)
pairs = [("tea", f"red kite {i} " * 12) for i in range(1000)]
expected = reranker.logits(pairs[:9]).tolist()

def start_scoring_thread():
    has_scored = threading.Event()
    def score_forever():
        while True:
            reranker.logits(pairs[:300])
            has_scored.set()
    threading.Thread(target=score_forever, daemon=True).start()
    has_scored.wait()

def check_forked_children():
    for should_score in (True, False, True):
        time.sleep(0.03)
        if not (child := os.fork()):
            signal.alarm(60)
            sys.exit(should_score and reranker.logits(pairs[:9]).tolist() != expected)
        assert os.waitpid(child, 0)[1] == 0
"""
SCRIPTS = {
    "fork": """
check_forked_children()
print("done")
""",
    "fork while another thread scores": """
start_scoring_thread()
check_forked_children()
assert reranker.logits(pairs[:9]).tolist() == expected
print("done")
""",
    "Ctrl-C": """
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
sequences = reranker.scorer.model.tokenizer(pairs).sequences
# `logits` waits for other threads, whereas the engine is interrupted between its own batches.
for score in (lambda: reranker.logits(pairs), lambda: reranker.scorer.engine.compute_logits(sequences)):
    for delay in (0.01, 0.05, 0.1):
        try:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                score()
        except KeyboardInterrupt:
            assert reranker.logits(pairs[:9]).tolist() == expected
print("done")
""",
    "a thread outlives the main thread": """
def score_later():
    threading.main_thread().join()
    assert abs(reranker.logits(pairs)[:9] - expected).max() < 1e-5
    print("done")
threading.Thread(target=score_later).start()
""",
    "exit while a daemon thread scores": """
start_scoring_thread()
time.sleep(0.03)
print("done")
""",
}

PR_SET_MDWE = 65
PR_GET_MDWE = 66
WITHOUT_EXECUTABLE_MEMORY = f"""
import ctypes, sys
assert ctypes.CDLL(None).prctl({PR_SET_MDWE}, 1, 0, 0, 0) == 0
from resift import Reranker, ResiftError
from resift.engines import registry
for engine, has_torch in [("native", True), ("openvino", True), ("auto", False), ("auto", True)]:
    registry.find_spec = lambda _: has_torch
    try:
        print(Reranker(sys.argv[1], engine=engine, device="cpu").logits([("tea", "red kite")])[0])
    except ResiftError as error:
        print(error)
"""


@pytest.mark.parametrize("engine", ["native", "openvino"])
@pytest.mark.parametrize("scenario", SCRIPTS)
def test_the_process_scores_correctly_and_exits_cleanly(run_script, tiny_model, scenario, engine):
    assert run_script(SETUP + SCRIPTS[scenario], tiny_model, engine) == "done\n"


def test_an_old_pytorch_beside_a_gpu_falls_back_to_the_cpu(run_script, tiny_model):
    source = """
import sys, types
import resift.engines.registry
resift.engines.registry.may_have_gpu = lambda: True
sys.modules["torch"] = types.SimpleNamespace(__version__="1.13")
print(resift.Reranker(sys.argv[1], precision="fp32").info.device)
"""
    assert run_script(source, tiny_model) == "cpu\n"


def test_a_host_that_forbids_executable_memory_gets_a_result_or_the_remedy(run_script, wide_model):
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(PR_GET_MDWE, 0, 0, 0, 0) < 0:
        pytest.skip("PR_SET_MDWE needs Linux 6.3.")
    *errors, logit = run_script(WITHOUT_EXECUTABLE_MEMORY, wide_model).splitlines()
    assert ["executable memory" in error and "resift[torch]" in error for error in errors] == [True] * 3
    expected = Reranker(wide_model, precision="fp32").logits([("tea", "red kite")])
    np.testing.assert_allclose(float(logit), expected, atol=1e-4)
