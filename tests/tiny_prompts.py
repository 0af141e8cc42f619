"""Tiny decoder re-rankers with a chat template, saved by sentence-transformers."""

import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from tiny import save_tiny_language_model


def select_message(role):
    return f'messages | selectattr("role", "eq", "{role}") | map(attribute="content") | first'


SYSTEM, QUERY, DOCUMENT = map(select_message, ("system", "query", "document"))
TEMPLATE = (
    f"<|im_start|>user\nTask: {{{{ {SYSTEM} | default('the tea') }}}}\nQuery: {{{{ {QUERY} }}}}\n"
    f"Document: {{{{ {DOCUMENT} }}}}\nRelevant?<|im_end|>\n<|im_start|>assistant\n"
)


def save_cross_encoder(base_model, directory, template=TEMPLATE, tokens=("yes", "no"), **settings):
    """The language model `base_model`, scored by `tokens`."""
    transformer = Transformer(
        str(base_model),
        transformer_task="text-generation",
        model_kwargs={"dtype": torch.float32},
        processor_kwargs={"chat_template": template},
        processing_kwargs=settings.pop("processing_kwargs", None),
    )
    head = LogitScore(*transformer.tokenizer.convert_tokens_to_ids(list(tokens)))
    CrossEncoder(modules=[transformer, head], device="cpu", **settings).save_pretrained(
        str(directory), create_model_card=False
    )
    return directory


def save_tiny_cross_encoder(directory, family="qwen3", **settings):
    base_model = save_tiny_language_model(directory / "base", family)
    return save_cross_encoder(base_model, directory / "model", **settings)


def compute_cross_encoder_logits(directory, pairs, instruction=None, **settings):
    model = CrossEncoder(str(directory), device="cpu", model_kwargs={"dtype": torch.float32}, **settings)
    return model.predict(pairs, prompt=instruction, activation_fn=torch.nn.Identity())
