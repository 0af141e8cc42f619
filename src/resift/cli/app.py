"""The `resift` command: its list of commands, and how errors and notes reach the user."""

import atexit
import gc
import io
import logging
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from resift.cli import (
    cache,
    calibrate,
    compress,
    convert,
    demo,
    evaluate,
    info,
    rerank,
    retrieve,
    run,
    sample,
    search,
    serve,
    study,
    train,
    tune,
)
from resift.errors import ResiftError
from resift.fileio import report_storage_limits
from resift.progress import log
from resift.version import __version__
lazy from resift.reporting.tables import escape_control_characters

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


class _StrictCommand(TyperCommand):
    """Refuses a repeated single-value option, of which Typer would use only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            _, _, parameters = self.make_parser(ctx).parse_args(list(args))
            for option, count in Counter(parameters).items():
                if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                    ctx.fail(f"{' / '.join(option.opts)} takes one value, but was given {count} times.")
        return super().parse_args(ctx, args)


_COMMAND_MODULES = (
    demo, rerank, search, retrieve, run, tune, evaluate, convert, sample, train, compress, study, serve,
    info, calibrate, cache,
)  # fmt: skip
"""In the order of `--help`. Each has `EXAMPLES`, and a function with the module's name."""

for _module in _COMMAND_MODULES:
    _name = _module.__name__.rpartition(".")[2]
    # Typer may join the lines of a paragraph, so each example is one paragraph.
    _epilog = "\n\n".join(f"$ {example}" for example in _module.EXAMPLES)
    app.command("eval" if _module is evaluate else _name, cls=_StrictCommand, epilog=_epilog)(
        getattr(_module, _name)
    )


def _show_version(requested: bool) -> None:
    if requested:
        print(f"resift {__version__}")
        raise typer.Exit


@app.callback()
def resift(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Re-rank passages with cross-encoders, and measure the gain."""


def _escape_message(message: str) -> str:
    """A message may quote the name of a file, a sheet, a column or a split, which must stay text."""
    return "\n".join(map(escape_control_characters, message.split("\n")))


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _escape_message(super().format(record))


def _skip_final_collections() -> None:
    """Garbage collection at exit takes about 0.15 s. Without it, torch's extensions would report leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def main() -> None:
    atexit.register(_skip_final_collections)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack some of a passage's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with report_storage_limits():
            app(prog_name="resift")
    except (ResiftError, OSError) as error:
        print(_escape_message(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
