import shutil
from dataclasses import fields

from tiny_prompts import TEMPLATE, save_tiny_cross_encoder
from toy import save_toy_collection

from resift.models.options import ModelOptions
from resift.sampling.options import SamplingOptions
from resift.study.datasets import DatasetCache
from resift.study.plan import METHOD_VERSION, make_plan, serialize_model_options
from resift.study.spec import read_spec
from resift.training.options import TrainingOptions


def test_folds_test_each_query_once_and_have_disjoint_splits(spec, tmp_path):
    data = save_toy_collection(tmp_path / "data", {"all": 30})
    datasets = DatasetCache()
    test_query_ids = []
    for trial in make_plan(read_spec(spec, data), datasets).trials["short"][0]:
        fold = datasets.get_fold_datasets(trial.fold)
        splits = [fold.tests["test"], fold.dev, fold.select_training_queries(trial.training_data)]
        assert [len(split.queries) for split in splits] == [6, 4, 20]
        assert len({query_id for split in splits for query_id in split.queries}) == 30
        test_query_ids += fold.tests["test"].queries
    assert len(test_query_ids) == len(set(test_query_ids)) == 30


def test_an_arm_inherits_data_keys_unless_it_names_other_data(spec):
    arms = [{"name": "same", "language": "fr"}, {"name": "other", "data": spec["data"]}]
    options = spec["options"] | {"encoding": "latin-1"}
    plan = make_plan(
        read_spec(spec | {"relevance_level": 1, "options": options, "arms": arms}), DatasetCache()
    )
    assert [
        trials[0][0].training_data.model_dump(exclude_defaults=True) for trials in plan.trials.values()
    ] == [
        {"data": spec["data"], "relevance_level": 1, "language": "fr", "encoding": "latin-1"},
        {"data": spec["data"], "encoding": "latin-1"},
    ]


def test_models_that_differ_only_in_their_chat_template_have_different_trial_keys(spec, tmp_path):
    original = save_tiny_cross_encoder(tmp_path)
    copied, edited = (shutil.copytree(original, tmp_path / name) for name in ("copied", "edited"))
    (edited / "chat_template.jinja").write_text(TEMPLATE.replace("Relevant?", "Useful?"))
    arms = [{"name": path.name, "model": str(path)} for path in (original, copied, edited)]
    plan = make_plan(read_spec(spec | {"arms": arms}), DatasetCache())
    original_key, copied_key, edited_key = (plan.keys[plan.trials[arm["name"]][0][0]] for arm in arms)
    assert original_key == copied_key != edited_key


def test_trial_keys_cover_every_option():
    """A key omits default values. If a default changes, increase METHOD_VERSION."""
    assert METHOD_VERSION == 1
    assert serialize_model_options(ModelOptions()) == {
        "device": "auto",
        "precision": "auto",
        "max_length": None,
        "long": None,
        "threads": None,
        "label": None,
        "engine": "auto",
        "instruction": None,
        "prompt": None,
    }
    for options_class, hashed_names in (
        (SamplingOptions, SamplingOptions().to_dict()),
        (TrainingOptions, TrainingOptions().to_dict()),
        (ModelOptions, {"model", "revision", *serialize_model_options(ModelOptions())}),
    ):
        assert set(hashed_names) == {field.name for field in fields(options_class)}
