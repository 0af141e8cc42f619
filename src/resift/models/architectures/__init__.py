"""The architectures that resift runs itself, by the `model_type` in config.json."""

from resift.models.architectures.base import Architecture, UnsupportedArchitectureError
from resift.models.architectures.bert import Bert, DistilBert, Electra, Roberta
from resift.models.architectures.deberta import Deberta
from resift.models.architectures.decoder import Decoder
from resift.models.architectures.gte import Gte
from resift.models.architectures.modernbert import ModernBert
from resift.models.checkpoint import Checkpoint
from resift.models.heads import ScoreTokens

FAMILIES: dict[str, type[Architecture]] = {
    "bert": Bert,
    "camembert": Roberta,
    "deberta-v2": Deberta,
    "distilbert": DistilBert,
    "electra": Electra,
    "gte": Gte,
    "llama": Decoder,
    "modernbert": ModernBert,
    "qwen2": Decoder,
    "qwen3": Decoder,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}


def load_architecture(checkpoint: Checkpoint, score_tokens: ScoreTokens | None = None) -> Architecture | None:
    """None if the model is of another family, or uses a variant that only transformers has.

    `score_tokens` is for a language model that has no LogitScore module to name them.
    """
    family = FAMILIES.get(checkpoint.config.get("model_type"))
    try:
        if family is Decoder:
            return Decoder(checkpoint, score_tokens)
        # An encoder's language-model head has layers before its output embedding.
        return family(checkpoint) if family and not score_tokens else None
    except UnsupportedArchitectureError:
        return None
