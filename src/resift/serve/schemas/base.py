"""The fields that every request has. Each API's name for a setting works in every format."""

import reprlib
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema
from starlette.exceptions import HTTPException

from resift.inputs.windows import WindowLimits
from resift.models.options import parse_instruction
from resift.serve.errors import make_limit_error
from resift.serve.tokenization import InputLimits

Count = Annotated[int, Field(ge=0, lt=2**63)]
Side = Literal["left", "right", "Left", "Right"]

_OBJECT_FIELDS = ("chat_template_kwargs", "relevant_spans")
_UNSUPPORTED_FIELDS = ("chat_template", "mm_processor_kwargs", "prompt_name")
"""In vLLM or TEI, these change the model's input."""


class RouteDefaults(NamedTuple):
    """What differs between APIs that have the same request body."""

    return_documents: bool = False
    string_documents: bool = False
    """Whether a returned document is a string and not an object."""
    max_tokens_per_doc: int | None = None


class InstructionFields(BaseModel):
    """`instruction` is the name that vLLM and LiteLLM use, and `instruct` that of SGLang."""

    instruction: str | None = Field(
        default=None, description="What counts as relevant, for a model whose prompt has a slot for that."
    )
    instruct: str | None = Field(default=None, description="Another name for `instruction`.")


class _TemplateArguments(InstructionFields):
    model_config = ConfigDict(extra="forbid")


def inline_schema(model: type[BaseModel]) -> WithJsonSchema:
    """A request's schema is embedded in the OpenAPI document, where a reference to `$defs` cannot resolve."""
    return WithJsonSchema(model.model_json_schema())


def merge_aliases[T](values: dict[str, T | None]) -> T | None:
    """The one value that the fields for the same setting give, by field name."""
    given = {name: value for name, value in values.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(value != first for value in given.values()):
        raise HTTPException(
            422, f"{' and '.join(given)} are one setting, but give different values. Give one."
        )
    return first


class ScoringRequest(InstructionFields):
    """Unknown fields are ignored, and null means absent."""

    model: Any = Field(None, description="One of `/v1/models`. A server with one model accepts any name.")
    chat_template_kwargs: Annotated[_TemplateArguments, inline_schema(_TemplateArguments)] | None = None
    raw_scores: bool | None = Field(None, description="Return logits instead of scores from 0 to 1.")
    use_activation: bool | None = Field(None, description="The opposite of `raw_scores`.")
    activation: bool | None = Field(None, description="Another name for `use_activation`.")
    max_tokens_per_query: Count | None = Field(None, description="Maximum number of tokens of the query.")
    max_tokens_per_doc: Count | None = Field(None, description="Maximum number of tokens per document.")
    max_chunks_per_doc: Count | None = Field(None, description="Maximum number of windows per document.")
    truncate: bool | None = Field(None, description="Read one window of a long text, not all of them.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Read one window of at most this many tokens. -1 is the model's limit."
    )
    truncation_direction: Side | None = Field(None, description="The end to cut. It implies `truncate`.")
    truncation_side: Side | None = Field(None, description="Another name for `truncation_direction`.")

    @classmethod
    def parse_body(cls, body: dict[str, Any]) -> Self:
        for name in _UNSUPPORTED_FIELDS:
            if body.get(name):
                raise HTTPException(422, f"{name} is not supported, and would change the scores. Omit it.")
        fields = _drop_nulls(body)
        if isinstance(arguments := fields.get("chat_template_kwargs"), dict):
            fields["chat_template_kwargs"] = _drop_nulls(arguments)
        for field in cls.model_fields.values():
            if isinstance(aliases := field.validation_alias, AliasChoices):
                merge_aliases({name: fields.get(name) for name in map(str, aliases.choices)})
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            raise HTTPException(422, _format_validation_error(error)) from None
        _ = request.returns_logits  # Raises now, and not after the scoring.
        return request

    @property
    def returns_logits(self) -> bool:
        is_activated = merge_aliases(
            {
                "raw_scores": None if self.raw_scores is None else not self.raw_scores,
                "use_activation": self.use_activation,
                "activation": self.activation,
            }
        )
        return is_activated is False

    def get_instruction(self) -> str | None:
        sources = {"": self, "chat_template_kwargs.": self.chat_template_kwargs or InstructionFields()}
        return merge_aliases(
            {
                prefix + name: parse_instruction(getattr(source, name))
                for prefix, source in sources.items()
                for name in InstructionFields.model_fields
            }
        )

    def get_input_limits(self, defaults: RouteDefaults) -> InputLimits:
        sides = {"truncation_direction": self.truncation_direction, "truncation_side": self.truncation_side}
        side = merge_aliases({name: value and value.lower() for name, value in sides.items()})
        has_passage_limit = self.max_tokens_per_doc or self.max_chunks_per_doc
        truncates = bool(side and not has_passage_limit) if self.truncate is None else self.truncate
        return InputLimits(
            WindowLimits(
                defaults.max_tokens_per_doc if self.max_tokens_per_doc is None else self.max_tokens_per_doc,
                1 if truncates or self.truncate_prompt_tokens else self.max_chunks_per_doc,
                from_end=side == "left",
            ),
            max_query_tokens=self.max_tokens_per_query or 0,
            max_length=max(self.truncate_prompt_tokens or 0, 0),
        )


def _drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _format_validation_error(error: ValidationError) -> str:
    """A union gives an error for each member. The most deeply nested one is about the intended member."""
    details = error.errors()
    name = details[0]["loc"][0]
    detail = max((item for item in details if item["loc"][0] == name), key=lambda item: len(item["loc"]))
    path = detail["loc"][1:]
    # In other fields, a string in the path names a member of a union.
    keys = (
        [f".{key}" for key in path] if name in _OBJECT_FIELDS else [f"[{x}]" for x in path if type(x) is int]
    )
    value = "missing" if detail["type"] == "missing" else reprlib.repr(detail["input"])
    return f"{name}{''.join(keys)} is {value}. {detail['msg']}."


def check_document_count(body: dict[str, Any], names: tuple[str, ...], max_documents: int) -> None:
    """Call it before validation, whose time grows with the count."""
    count = max((len(value) for name in names if isinstance(value := body.get(name), list)), default=0)
    if count > max_documents:
        raise make_limit_error(
            f"{count:,} documents exceed the limit of {max_documents:,}", "--max-documents"
        )
