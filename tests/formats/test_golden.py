"""Values that a hash or a seed decides must equal golden.json, which release 0.1.0 computed.

Splits, samples, trial names and resumption depend on these values. Never regenerate golden.json.
"""

import json
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from toy import save_toy_collection

import resift
from resift.hashing import stable_hash
from resift.study.datasets import DatasetCache
from resift.study.plan import make_plan
from resift.study.spec import read_spec
from resift.training.work_directory import WorkDirectory

START = str(Path(__file__).parent / "0.1.0" / "start")
SAMPLING_OPTIONS = [
    {},
    {"seed": 1},
    {"num_queries": 4, "num_positives": 2, "seed": 7},
    {"num_queries": 4, "skip_top": 2, "max_rank": 6},
    {"num_queries": 4, "negatives_from": "random", "seed": 2},
    {"num_queries": 4, "negatives_from": "mixed", "min_positives": 2, "seed": 3},
]


def save_collection(directory):
    return str(save_toy_collection(directory / "data", {"train": 15}, positives=2, others=5))


def compute_hashes(directory):
    inputs = [[], ["tea"], [0, "q1"], ["fold", "é\ud800"], [{"b": (1, 2.5), "a": None}, True, Path("a")]]
    return [stable_hash(*parts) for parts in inputs]


def compute_samples(directory):
    data = save_collection(directory)
    return [
        [
            " ".join([group.query_id, *(passage.id for passage in group.passages)])
            for group in resift.sample(data, num_negatives=2, **options).groups[:8]
        ]
        for options in SAMPLING_OPTIONS
    ]


def compute_study_plan(directory):
    arms = [
        {"name": "default"},
        {"name": "options", "loss": "pairwise", "num_queries": 5, "max_length": 32, "long": "mean"},
        {"name": "merger", "merger": "transformer", "merger_size": 4, "max_windows": 3, "language": "fr"},
        {"name": "teacher", "loss": "margin-mse", "teacher": START},
    ]
    spec = {
        "data": save_collection(directory),
        "seeds": [0, 3],
        "folds": 2,
        "options": {"model": START, "max_windows": 8},
        "arms": arms,
        "tests": [{"name": "test"}, {"name": "shallow", "one_positive": True}],
    }
    library = DatasetCache()
    plan = make_plan(read_spec(spec), library)
    folds = [library.get_fold_datasets(trial.fold) for trial in plan.trials["default"][0]]
    return {
        "trials": {plan.labels[trial]: key for trial, key in plan.keys.items()},
        "test": [" ".join(fold.tests["test"].queries) for fold in folds],
        "dev": [" ".join(fold.dev.queries) for fold in folds],
        "one_positive": [" ".join(map(min, fold.tests["shallow"].qrels.values())) for fold in folds],
    }


def compute_job_inputs(directory):
    """The held-out queries and inputs.json, for a collection and for a file of groups."""
    groups_file = directory / "groups.jsonl"
    rows = [
        {
            "version": 1,
            "query_id": f"q{index}",
            "query": f'it\'s "é"\t{index}',
            "positive": {"id": "p", "text": "a\\b\n", "teacher": index / 3},
            "negatives": [{"id": number, "text": f"{number}'", "teacher": -1} for number in range(index % 3)],
        }
        for index in range(12)
    ]
    groups_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    jobs = []

    def record_inputs(job, groups, validation_set, context):
        inputs = json.loads((job.directory / "inputs.json").read_text())
        del inputs["model"]  # An absolute path.
        inputs.pop("version", None)
        del inputs["the schedule"]  # Not compared for a job of an earlier version.
        # Added later. On resumption, an absent key equals None.
        for name in ("prompt", "instruction", "frozen_layers", "start_weight"):
            assert inputs.pop(name, None) is None
        jobs.append({"held_out": [task.query_id for task in validation_set.tasks], "inputs": inputs})
        raise KeyboardInterrupt

    for index, data in enumerate((save_collection(directory), groups_file)):
        with patch("resift.training.fine_tuning.fine_tune", record_inputs), suppress(KeyboardInterrupt):
            resift.train(data, directory / f"model-{index}", model=START, precision="fp32", max_windows=8)
    return jobs


def compute_unordered_digests(directory):
    """The trial names and the resume digest of a study and a job that 0.1.0 began on unordered candidates."""
    rows = [
        f"q{number},{'q' if index < 3 else 'x'}{number}{' tea' * index},{int(index == 1)}"
        for number in range(12)
        for index in range(6)
    ]
    data = directory / "table.csv"
    data.write_text("\n".join(["query,passage,label", *rows]))
    spec = {"data": str(data), "folds": 2, "seeds": [0], "options": {"model": START}, "arms": [{"name": "a"}]}
    trial_names = list(make_plan(read_spec(spec), DatasetCache(legacy_defaults=True)).keys.values())
    digests = []

    def record_digest(job, *arguments):
        digests.append(json.loads((job.directory / "inputs.json").read_text())["the data"])
        raise KeyboardInterrupt

    with (
        patch("resift.training.fine_tuning.fine_tune", record_digest),
        patch.multiple(WorkDirectory, has_legacy_state=True, has_state=True, create=True),
        suppress(KeyboardInterrupt),
    ):
        resift.train(
            data, directory / "model", model=START, precision="fp32", num_negatives=2, overwrite=True
        )
    return {"trials": trial_names, "digests": digests}


COMPUTATIONS = {
    "unordered_digests": compute_unordered_digests,
    "hashes": compute_hashes,
    "samples": compute_samples,
    "study_plan": compute_study_plan,
    "job_inputs": compute_job_inputs,
}


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_values_equal_those_of_the_first_release(name, tmp_path):
    expected = json.loads(Path(__file__).with_name("golden.json").read_text())
    assert COMPUTATIONS[name](tmp_path) == expected[name]
