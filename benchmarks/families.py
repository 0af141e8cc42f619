"""CPU scoring of a decoder, ModernBERT and DeBERTa-v3, beside the fastest peer setting that is accurate.

A setting is accurate if its mean logit error is under 10% of the fp32 logits' standard deviation. A cached
survey selects the finalists. The fastest of them, and its batch size, are selected on TREC DL 2020. That peer
and resift then take turns on queries of TREC DL 2019, one call per query, including tokenization.
A model with random weights is compared with the setting that was selected for its trained counterpart.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

from contenders import RESIFT, Contender, Response, WorkerSpec, print_header, print_row, run_interleaved
from family_models import BUILDERS, TRAINED_COUNTERPARTS, ensure_model, load_reference
from family_survey import select_finalists, survey_peers
from peer_checkpoint import ensure_peer_checkpoint
from peer_environments import WORK_DIRECTORY
from peer_search import PeerSearch
from workload import Request, compute_logit_errors, load_requests, select_evenly

from resift.engines.hardware import get_usable_cpu_count

QUERY_COUNTS = {
    "smollm2-135m": (1, 10),
    "modernbert-base": (2, 10),
    "mxbai-xsmall": (3, 10),
    "ettin-17m-shape": (10, 10),
    "qwen3-0.6b-shape": (1, 3),
}
"""The numbers of queries for selecting the peer, and for timing. Each has 10 passages."""


def get_selection_path(name: str, models_directory: Path) -> Path:
    return models_directory / f"{name}.selection.txt"


def list_candidate_peers(name: str, models_directory: Path) -> list[str]:
    """Until the trained counterpart has been timed, random weights get the fastest setting of its survey."""
    if not (counterpart := TRAINED_COUNTERPARTS.get(name)):
        return select_finalists(survey_peers(name, models_directory))
    path = get_selection_path(counterpart, models_directory)
    return [path.read_text()] if path.exists() else list_candidate_peers(counterpart, models_directory)[:1]


def prepare_peers(name: str, models_directory: Path) -> None:
    """Fill the caches of the model, the exports and the survey. Print the survey."""
    if name in TRAINED_COUNTERPARTS:
        directory = ensure_peer_checkpoint(ensure_model(name, models_directory))
        [peer] = list_candidate_peers(name, models_directory)
        Contender(WorkerSpec(peer, str(directory))).close()
        return
    results = survey_peers(name, models_directory)
    finalists = select_finalists(results)
    for peer, result in results.items():
        cells = ("no result", "", "")
        if result:
            cells = (f"{1000 * result.cpu_seconds:.0f}", f"{result.relative_error:.1%}", result.pair_count)
        print_row(name, peer, *cells, "yes" if peer in finalists else "")


def format_results(name: str, models_directory: Path, responses: dict[str, Response]) -> tuple[float, str]:
    """Pairs per second, and the relative error. Random weights have no meaningful error."""
    logits = {query: response.logits for query, response in responses.items()}
    throughput = sum(map(len, logits.values())) / sum(response.seconds for response in responses.values())
    if name in TRAINED_COUNTERPARTS:
        return throughput, ""
    return throughput, f"{compute_logit_errors(logits, load_reference(name, models_directory)[1])[1]:.1%}"


def time_model(name: str, models_directory: Path) -> None:
    directory = ensure_model(name, models_directory)
    tuning_count, timed_count = QUERY_COUNTS[name]
    tuning_requests = [
        Request(query, select_evenly(candidates, 10))
        for query, candidates in select_evenly(load_requests("trec-dl-2020", 100).values(), tuning_count)
    ]
    requests, _ = load_reference(TRAINED_COUNTERPARTS.get(name, name), models_directory)
    with (
        PeerSearch(list_candidate_peers(name, models_directory), skip_survey=True) as search,
        closing(Contender(WorkerSpec(RESIFT, str(directory)))) as contender,
    ):
        print(contender.log_path.read_text(), file=sys.stderr)
        peer_model = str(ensure_peer_checkpoint(directory))
        peer = search.find_fastest_peer(peer_model, get_usable_cpu_count(), tuning_requests)
        get_selection_path(name, models_directory).write_text(peer.spec.name)
        contender.tune_batch_size(tuning_requests)
        functions = {RESIFT: contender.score_request, peer.spec.name: peer.score_request}
        results = run_interleaved(functions, dict(select_evenly(requests.items(), timed_count)))
    throughput, error = format_results(name, models_directory, results[RESIFT])
    peer_throughput, peer_error = format_results(name, models_directory, results[peer.spec.name])
    print_row(
        name,
        f"{throughput:.1f}",
        error,
        f"{peer.spec.name}, batch {peer.batch_size}",
        f"{peer_throughput:.1f}",
        peer_error,
        f"{throughput / peer_throughput:.2f}x",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=BUILDERS, help="Default: all.")
    parser.add_argument("--models-directory", type=Path, default=WORK_DIRECTORY / "models")
    parser.add_argument("--survey", action="store_true", help="Only fill the caches and print the survey.")
    args = parser.parse_args()

    if args.survey:
        print_header("Model", "Peer", "CPU ms per pair", "Error", "Pairs for the error", "Finalist")
    else:
        print_header("Model", "resift, pairs/s", "Error", "Peer", "Peer, pairs/s", "Peer's error", "Speedup")
    for name in args.models or BUILDERS:
        (prepare_peers if args.survey else time_model)(name, args.models_directory)


if __name__ == "__main__":
    main()
