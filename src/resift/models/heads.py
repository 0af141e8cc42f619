"""The classification head, from a pooled vector to one output for each label."""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from resift.errors import ResiftError
from resift.models.checkpoint import Checkpoint, CheckpointConfig, IncompleteCheckpointError, RowDifference
from resift.models.ops import Activation, Ops, Pooling

_TOKEN_HEAD = "logit_score"
_MODULE_ACTIVATIONS: dict[str, Activation | None] = {
    "GELU": "gelu",
    "Identity": None,
    "ReLU": "relu",
    "SiLU": "silu",
    "Tanh": "tanh",
}
_MODULE_POOLINGS: dict[str, Pooling] = {
    "cls": "first",
    "pooling_mode_cls_token": "first",
    "lasttoken": "last",
    "pooling_mode_lasttoken": "last",
    "mean": "mean",
    "pooling_mode_mean_tokens": "mean",
}


@dataclass(frozen=True)
class Dense:
    name: str
    activation: Activation | None = None
    dropout: float = 0.0
    """Applied to the input, in training."""


@dataclass(frozen=True)
class Norm:
    name: str
    eps: float = 1e-5


@dataclass(frozen=True)
class Head:
    layers: tuple[Dense | Norm, ...]
    pooling: Pooling = "first"

    def __call__[T](self, ops: Ops[T], hidden_states: T) -> T:
        for layer in self.layers:
            if isinstance(layer, Norm):
                hidden_states = ops.layer_norm(hidden_states, layer.name, layer.eps)
            else:
                hidden_states = ops.linear(ops.dropout(hidden_states, layer.dropout), layer.name)
                hidden_states = (
                    ops.activation(hidden_states, layer.activation) if layer.activation else hidden_states
                )
        return hidden_states


class ScoreTokens(NamedTuple):
    """A language model's score is the logit of one token, minus that of another if there is one."""

    true_token_id: int
    false_token_id: int | None = None

    def select_rows(self, row_count: int, model_name: str) -> tuple[int, ...]:
        """The indices of the tokens' rows in an output embedding. Raises if one is out of range."""
        rows = (self.true_token_id,) + (() if self.false_token_id is None else (self.false_token_id,))
        if not all(isinstance(row, int) and 0 <= row < row_count for row in rows):
            raise ResiftError(
                f"{model_name} has true_token_id={self.true_token_id!r} and false_token_id="
                f"{self.false_token_id!r}, but its token ids are 0 to {row_count - 1}. Save the model again."
            )
        return rows


def read_score_tokens(checkpoint: CheckpointConfig) -> ScoreTokens | None:
    """Those of sentence-transformers' LogitScore module, if that is the only module after the model."""
    if [module["type"].rpartition(".")[2] for module in checkpoint.modules[1:]] != ["LogitScore"]:
        return None
    [config] = checkpoint.module_configs
    true_token_id: Any = config.get("true_token_id")  # The head validates it against the vocabulary.
    return ScoreTokens(true_token_id, config.get("false_token_id"))


def make_token_head(checkpoint: Checkpoint, output_embedding: str, tokens: ScoreTokens) -> Head:
    """Only the rows of `tokens` are read from the module `output_embedding`."""
    source = f"{output_embedding}.weight"
    rows = tokens.select_rows(checkpoint.get_shape(source)[0], checkpoint.name)
    checkpoint.row_differences[f"{_TOKEN_HEAD}.weight"] = RowDifference(source, rows)
    return Head((Dense(_TOKEN_HEAD),), "last")


def load_head(checkpoint: Checkpoint, default: Head) -> Head:
    """The head saved as sentence-transformers modules if there is one, else the family's default head."""
    head = _read_module_head(checkpoint) if len(checkpoint.modules) > 1 else default
    if not head.layers or any(f"{layer.name}.weight" not in checkpoint for layer in head.layers):
        raise_missing_head(checkpoint)
    return head


def raise_missing_head(checkpoint: CheckpointConfig) -> NoReturn:
    raise IncompleteCheckpointError(
        f"{checkpoint.name} has no trained head for scoring pairs, so its scores would be random. "
        "Use a cross-encoder, not an embedding model or a bare encoder."
    )


def is_saved_as_classifier(checkpoint: CheckpointConfig) -> bool:
    """Whether config.json names a sequence classifier, or names no architecture at all."""
    architectures: list[str] = checkpoint.config.get("architectures") or ["ForSequenceClassification"]
    return architectures[0].endswith("ForSequenceClassification")


def has_scoring_modules(checkpoint: CheckpointConfig) -> bool:
    """Whether its sentence-transformers modules end in scores. An embedding model's do not."""
    return bool(read_score_tokens(checkpoint)) or any(
        config.get("module_output_name") == "scores" for config in checkpoint.module_configs
    )


def _read_module_head(checkpoint: Checkpoint) -> Head:
    layers: list[Dense | Norm] = []
    pooling = ""
    if not has_scoring_modules(checkpoint):
        raise_missing_head(checkpoint)
    for module, config in zip(checkpoint.modules[1:], checkpoint.module_configs, strict=True):
        module_type = module["type"].rpartition(".")[2]
        path = module["path"]
        activation = config.get("activation_function", "").rpartition(".")[2]
        if module_type == "Pooling":
            flags = [key for key, enabled in config.items() if key.startswith("pooling_mode_") and enabled]
            pooling = config.get("pooling_mode") or "+".join(flags)
        elif module_type == "LayerNorm":
            layers.append(Norm(f"{path}.norm"))
        elif module_type == "Dense" and activation in _MODULE_ACTIVATIONS and not config.get("use_residual"):
            layers.append(Dense(f"{path}.linear", _MODULE_ACTIVATIONS[activation]))
        else:
            raise ResiftError(f"{checkpoint.name}: resift cannot run the head module {path} with {config}.")
    if not isinstance(pooling, str) or pooling not in _MODULE_POOLINGS:
        raise ResiftError(
            f"{checkpoint.name} has pooling_mode={pooling!r}. resift supports cls, lasttoken and mean."
        )
    return Head(tuple(layers), _MODULE_POOLINGS[pooling])
