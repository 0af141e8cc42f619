"""A script that reduces a chat template to fixed text and slots. It reads and writes JSON.

A template is code from a checkpoint. Jinja's sandbox bounds neither time nor memory, so it runs in a process
of its own, with limits on both. It never sees a user's text. This file imports nothing from resift.
"""

import json
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MESSAGE_ROLES = {"instruction": "system", "query": "query", "passage": "document"}
_PROBE_TEXTS = (
    "",
    " ",
    "a",
    "0",
    " \tMixed  CASE, é 茶.\n\n<b a='1'>&\"\\ {{ x }} %s\r\n",
    "word " * 200_000,
)
_MAX_LENGTH_CONSTANT = 100_000
_MAX_PROMPT_CHARACTERS = 100_000

type Layout = list[str | tuple[str, bool, bool]]
"""Fixed text, or a slot: its role, and whether its text is stripped on the left and on the right."""


class UnsupportedTemplateError(Exception):
    """The message completes the sentence "The chat template ..."."""


class _GenerationTag(Extension):
    """transformers' tag that marks generated text. It does not change the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class TemplateAnalyzer:
    """It renders as transformers does, with the messages of sentence-transformers."""

    def __init__(self, source: str, variables: dict[str, Any], is_structured: bool) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **kwargs: json.dumps(
            value, **{"ensure_ascii": False, **kwargs}
        )
        environment.filters["random"] = _reject_varying_output
        environment.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": _reject_varying_output,
            "lipsum": _reject_varying_output,
        }
        self._template = environment.from_string(source)
        self._constants = dict.fromkeys(
            node.value for node in environment.parse(source).find_all(nodes.Const)
        )
        self._variables = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
        self._is_structured = is_structured

    def find_layout(self, roles: list[str], fixed_texts: dict[str, str]) -> Layout:
        """The layout with slots for `roles`. It reproduces the template's output for every probe text."""
        markers = {role: f"{secrets.randbits(96):030}" for role in roles}
        output = self._render_texts(fixed_texts | markers)
        if len(output) > _MAX_PROMPT_CHARACTERS:
            raise UnsupportedTemplateError(f"gives more than {_MAX_PROMPT_CHARACTERS:,} characters")
        slots = {}
        for role, marker in markers.items():
            count = output.count(marker)
            if count == 0 or (count > 1 and role != "instruction"):
                raise UnsupportedTemplateError(
                    f"has the whole {_MESSAGE_ROLES[role]!r} message {count} times, not once"
                )
            padded = self._render_texts(fixed_texts | markers | {role: f"\f{marker}\f"})
            slots[marker] = role, f"\f{marker}" not in padded, f"{marker}\f" not in padded
        layout: Layout = [slots.get(part, part) for part in re.split(f"({'|'.join(slots)})", output) if part]

        for text, probed_roles in product(self._iterate_probe_texts(), [roles, *([role] for role in roles)]):
            texts = markers | dict.fromkeys(probed_roles, text)
            if not texts.get("instruction", "absent").strip():
                continue  # A blank instruction is treated as none.
            if self._render_texts(fixed_texts | texts) != _fill_layout(layout, texts):
                raise UnsupportedTemplateError(
                    f"changes or branches on its input, such as {text[:40]!r} ({len(text):,} characters)"
                )
        return layout

    def _iterate_probe_texts(self) -> Iterator[str]:
        """Common edge cases, and texts made from each string and length that the template could test for."""
        yield from _PROBE_TEXTS
        for constant in self._constants:
            if isinstance(constant, str):
                yield from (constant, f"a {constant} b")
            elif isinstance(constant, int) and constant < _MAX_LENGTH_CONSTANT:
                yield from ("a" * constant, " ".join("a" * constant))

    def _render_texts(self, texts: dict[str, str]) -> str:
        messages = [
            {
                "role": message_role,
                "content": [{"type": "text", "text": texts[role]}] if self._is_structured else texts[role],
            }
            for role, message_role in _MESSAGE_ROLES.items()
            if role in texts
        ]
        return self._template.render(self._variables, messages=messages)


def _fill_layout(layout: Layout, texts: dict[str, str]) -> str:
    parts = []
    for part in layout:
        if isinstance(part, str):
            parts.append(part)
        else:
            role, strips_left, strips_right = part
            text = texts[role].lstrip() if strips_left else texts[role]
            parts.append(text.rstrip() if strips_right else text)
    return "".join(parts)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _reject_varying_output(*_: object) -> NoReturn:
    raise UnsupportedTemplateError("uses the date or random text, so a pair's score would vary")


def analyze_template(request: dict[str, Any]) -> dict[str, Any]:
    try:
        analyzer = TemplateAnalyzer(request["source"], request["variables"], request["is_structured"])
        default_texts = {"instruction": text} if (text := request["default_instruction"]) else {}
        layouts = {"layout": analyzer.find_layout(["query", "passage"], default_texts)}
    except UnsupportedTemplateError as error:
        return {"error": str(error)}
    except MemoryError:
        return {"error": "exceeds the memory limit"}
    except Exception as error:  # A template can raise any exception.
        return {"error": f"fails with {type(error).__name__}: {str(error)[:200]}"}
    with suppress(Exception):  # The template then has no slot for an instruction.
        layouts["instruction_layout"] = analyzer.find_layout(list(_MESSAGE_ROLES), {})
    return layouts


def _limit_resources(cpu_seconds: int, memory_bytes: int) -> None:
    if sys.platform != "win32":
        import resource

        for kind, limit in ((resource.RLIMIT_CPU, cpu_seconds), (resource.RLIMIT_AS, memory_bytes)):
            with suppress(ValueError):  # The limit is already lower, or macOS does not support it.
                resource.setrlimit(kind, (limit, limit))


if __name__ == "__main__":
    _limit_resources(*map(int, sys.argv[1:]))
    json.dump(analyze_template(json.load(sys.stdin)), sys.stdout)
