import numpy as np
import pytest
import torch
import transformers
from tiny import SPECIFIC, WORDS, make_random_pairs, save_tiny_model
from toy import NO_DROPOUT

from resift import Reranker, ResiftError
from resift.engines.torch.dropout import apply_dropout
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.pipeline.scoring import ScoringTask
from resift.sampling.groups import Group, Passage
from resift.training import gradient_check
from resift.training.export import export_baseline, export_step_zero
from resift.training.module import TrainingModule, TransformersBackbone
from resift.training.module_scorer import ModuleScorer
from resift.training.options import TrainingOptions

TEXTS = [passage for _, passage in make_random_pairs()]
GROUPS = [
    Group("q", query, Passage("p", texts[0], 1.0), tuple(Passage("n", text, -1.0) for text in texts[1:]))
    for query, texts in (
        ("red kite", TEXTS[:-5:-1]),
        ("tea", TEXTS[1:3]),
        ("salt", TEXTS[3:5]),
        ("a", TEXTS[:1]),
    )
]
PAIRS = [(group.query, passage.text) for group in GROUPS for passage in group.passages]
OTHER_FAMILY = "mpnet"
"""A family that only transformers runs."""
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def build_module(source, directory, training_options=None, device="cpu", bf16=False, **options):
    training_options = training_options or TrainingOptions()
    options = ModelOptions(str(source), **options)
    directory.mkdir(exist_ok=True)
    export_baseline(options, directory / "start", 0)
    export_step_zero(directory / "start", directory / "initial", options, training_options, 0)
    model = load_model(ModelOptions(str(directory / "initial")), training_options.window_limit)
    return TrainingModule(model, training_options, torch.device(device), "bf16" if bf16 else "fp32")


def run_backward(module):
    module.gradients.zero_()
    loss = torch.tensor(module.accumulate_gradients(GROUPS))
    return loss, {name: weight.grad.cpu().clone() for name, weight in module.weights.items()}


def compute_infonce(logits):
    parts = torch.as_tensor(logits).split([len(group.passages) for group in GROUPS])
    return sum(-part.log_softmax(0)[0] for part in parts)


@pytest.fixture(scope="module")
def no_dropout_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("no_dropout_model"), "bert", **NO_DROPOUT)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", SPECIFIC)
def test_gradients_match_transformers(tmp_path, family, device):
    distilbert_settings = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    settings = {"distilbert": distilbert_settings, "modernbert": {}}.get(
        family, dict.fromkeys(NO_DROPOUT, 0.0)
    )
    directory = save_tiny_model(tmp_path / "model", family, **settings)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(directory).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt")
    compute_infonce(reference(**inputs).logits[:, 0]).backward()
    _, gradients = run_backward(build_module(directory, tmp_path, device=device))
    assert gradients.keys() == dict(reference.named_parameters()).keys()
    for name, weight in reference.named_parameters():
        torch.testing.assert_close(gradients[name], weight.grad, atol=1e-4, rtol=1e-3, msg=name)


@pytest.mark.parametrize("loss", ["infonce", "pointwise", "bertlets", "pairwise", "margin-mse"])
def test_micro_batches_hold_whole_groups_and_change_nothing(no_dropout_model, tmp_path, loss):
    modules = [
        build_module(
            no_dropout_model, tmp_path / str(batch_tokens), TrainingOptions(loss, batch_tokens=batch_tokens)
        )
        for batch_tokens in (None, 1)
    ]
    assert [len(module._split_micro_batches(GROUPS)) for module in modules] == [1, len(GROUPS)]
    (expected_loss, expected_gradients), (actual_loss, actual_gradients) = map(run_backward, modules)
    torch.testing.assert_close(actual_loss, expected_loss)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("long", ["max", "mean", "truncate"])
def test_training_windows_long_passages_as_scoring_does(no_dropout_model, tmp_path, long):
    loss, _ = run_backward(
        build_module(no_dropout_model, tmp_path, TrainingOptions(batch_tokens=120), long=long, max_length=32)
    )
    logits = Reranker(no_dropout_model, precision="fp32", long=long, max_length=32).logits(PAIRS)
    torch.testing.assert_close(loss, compute_infonce(logits))


LATE_TEXTS = [" ".join(["wind"] * 400 + [word] * 10) for word in ("safe", "lamp")]
LATE_GROUP = Group("q", "code", Passage("p", LATE_TEXTS[0]), (Passage("n", LATE_TEXTS[1]),))


@pytest.mark.parametrize("long", ["max", "mean", "learned"])
def test_training_reads_past_window_8_by_default(no_dropout_model, tmp_path, long):
    """The two passages differ only after about twenty windows, where the positive has its best one."""
    module = build_module(
        no_dropout_model, tmp_path, TrainingOptions(batch_tokens=100), long=long, max_length=32
    )
    ranker = Reranker(tmp_path / "initial", precision="fp32")
    hits = ranker.rerank("code", [f"{word} " * 50 for word in WORDS])
    positive, negative = (hits[-1].text * 8 + hit.text for hit in (hits[0], hits[-1]))
    group = Group("q", "code", Passage("p", positive), (Passage("n", negative),))
    loss = torch.tensor(module.accumulate_gradients([group]))
    logits = torch.as_tensor(ranker.logits([("code", positive), ("code", negative)]))
    assert logits[0] - logits[1] > 1e-3
    torch.testing.assert_close(loss, -logits.log_softmax(0)[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize("long", ["max", "mean", "learned"])
def test_saved_activations_are_bounded_and_gradients_do_not_depend_on_the_bound(
    no_dropout_model, tmp_path, long
):
    def measure_backward(batch_tokens):
        module = build_module(
            no_dropout_model, tmp_path, TrainingOptions(batch_tokens=batch_tokens), long=long, max_length=32
        )
        saved_sizes = []

        def record_size(tensor):
            saved_sizes.append(len(tensor) if tensor.ndim == 2 else 0)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            module.accumulate_gradients([LATE_GROUP])
        return max(saved_sizes), {name: weight.grad for name, weight in module.weights.items()}

    saved_row_count, gradients = measure_backward(100)
    _, expected = measure_backward(100_000)
    assert saved_row_count <= 200  # The windows hold over 1,000 tokens.
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)


def test_windows_are_capped(no_dropout_model, tmp_path):
    loss, _ = run_backward(
        build_module(no_dropout_model, tmp_path, TrainingOptions(max_windows=1), max_length=32)
    )
    logits = Reranker(no_dropout_model, precision="fp32", long="truncate", max_length=32).logits(PAIRS)
    torch.testing.assert_close(loss, compute_infonce(logits))


@pytest.mark.parametrize("kind", ["attention", "transformer"])
def test_gradients_reach_a_merger_and_every_engine_runs_it(no_dropout_model, tmp_path, kind):
    module = build_module(
        no_dropout_model, tmp_path, TrainingOptions(merger=kind, merger_size=10), max_length=32
    )
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    for _ in range(3):  # Some of its weights start at zero, which hides those before them at first.
        optimizer.step()
        loss, gradients = run_backward(module)
    nonzero_names = [name for name, gradient in gradients.items() if gradient.abs().max() > 0]
    assert {name for name in module.weights if name.endswith("weight")} <= set(nonzero_names)
    assert module.weights["merger.describe.weight"].shape == (10, 32)
    assert ("merger.mix.weight" in nonzero_names) == (kind == "transformer")

    module.save_model(tmp_path / "saved")
    for engine, device in [("openvino", "cpu"), *(("torch", device) for device in DEVICES)]:
        ranker = Reranker(tmp_path / "saved", engine=engine, device=device, precision="fp32")
        assert (ranker.info.long, ranker.info.max_length) == ("learned", 32)
        logits = ranker.logits(PAIRS)
        torch.testing.assert_close(compute_infonce(logits), loss, atol=1e-4, rtol=1e-4)
        np.testing.assert_allclose([ranker.logits([pair])[0] for pair in PAIRS], logits, atol=1e-4)
        np.testing.assert_allclose(
            ranker.logits(make_random_pairs(range(70)) + PAIRS)[70:], logits, atol=1e-4
        )


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_stays_close_and_keeps_fp32_weights(no_dropout_model, tmp_path, device):
    fp32_loss, _ = run_backward(build_module(no_dropout_model, tmp_path / "a"))
    loss, gradients = run_backward(build_module(no_dropout_model, tmp_path / "b", device=device, bf16=True))
    assert 0 < abs(loss.item() - fp32_loss.item()) < 0.1
    assert all(x.dtype == torch.float32 and x.isfinite().all() for x in (loss, *gradients.values()))


def test_dropout_keeps_the_mean_and_depends_on_the_seed_alone():
    ones = torch.ones(500, 400)
    torch.manual_seed(0)
    first = apply_dropout(ones, 0.3)
    second = apply_dropout(ones, 0.3)
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.09, abs=0.005)
    apply_dropout(torch.ones(3_000_000), 0.3)
    torch.manual_seed(0)
    assert torch.equal(apply_dropout(ones, 0.3), first)


class EagerGraphRunner:
    """Runs the padded batch that a GPU would capture."""

    def accumulate_gradients(self, key, host_inputs, compute_loss):
        loss = compute_loss(host_inputs)
        loss.backward()
        return loss.item()


@pytest.mark.parametrize(("long", "merger"), [("max", None), ("mean", None), ("learned", "transformer")])
def test_padding_for_cuda_graphs_changes_no_gradient(no_dropout_model, tmp_path, long, merger):
    module = build_module(
        no_dropout_model, tmp_path, TrainingOptions(merger=merger), long=long, max_length=32
    )
    expected = run_backward(module)
    module._graphs = EagerGraphRunner()
    torch.testing.assert_close(run_backward(module), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("faulty_bf16_flags", "expected"),
    [([], ("mps", True)), ([True], ("mps", False)), ([True, False], ("cpu", False))],
)
def test_faulty_gpu_gradient_falls_back(no_dropout_model, monkeypatch, caplog, faulty_bf16_flags, expected):
    def build_fake_module(model, training_options, device, precision):
        module = TrainingModule(model, training_options, torch.device("cpu"), precision)
        bf16 = precision == "bf16"
        module.requested = device.type, bf16
        if device.type == "mps" and bf16 in faulty_bf16_flags:
            module.weights["bert.pooler.dense.weight"].register_hook(torch.neg)
        return module

    monkeypatch.setattr(gradient_check, "TrainingModule", build_fake_module)
    arguments = (
        load_model(ModelOptions(str(no_dropout_model))),
        TrainingOptions(),
        torch.device("mps"),
        "bf16",
    )
    assert gradient_check.build_checked_module(*arguments).requested == expected
    assert caplog.text.count("Falling back") == len(faulty_bf16_flags)
    if expected[0] == "cpu":
        with pytest.raises(ResiftError, match="--device cpu"):
            gradient_check.build_checked_module(*arguments, allow_cpu=False)


@pytest.mark.parametrize(("family", "long"), [("bert", "max"), ("bert", "learned"), (OTHER_FAMILY, "mean")])
def test_validation_scores_the_weights_in_memory_as_reranker_scores_them_saved(tmp_path, family, long):
    """Training is limited to one window, and validation is not."""
    model_directory = save_tiny_model(tmp_path / "model", family)
    module = build_module(model_directory, tmp_path, TrainingOptions(max_windows=1), long=long, max_length=32)
    assert isinstance(module.backbone, TransformersBackbone) == (family == OTHER_FAMILY)
    scorer = ModuleScorer(module, 1)
    tasks = [ScoringTask("q", "red kite", {str(index): text for index, text in enumerate(TEXTS)})]
    pairs = [("red kite", text) for text in TEXTS]
    previous_logits = list(dict(scorer.score_tasks(tasks))["q"].values())
    for _ in range(2):
        run_backward(module)
        torch.optim.SGD(module.parameters(), 0.01).step()
        logits = list(dict(scorer.score_tasks(tasks))["q"].values())
        module.save_model(tmp_path / "saved")
        expected = Reranker(tmp_path / "saved", precision="fp32").logits(pairs)
        assert logits == pytest.approx(expected, abs=1e-4)
        assert logits != pytest.approx(previous_logits, abs=1e-3)
        previous_logits = logits
