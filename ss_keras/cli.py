"""The `ss-keras` command: parsing, messages and exit codes.

What needs TensorFlow is imported inside the commands, so that help and mistakes come at once.
"""

import dataclasses
import importlib.metadata
import inspect
import json
import logging
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ss_keras.corpus import read_lines
from ss_keras.errors import InputError
from ss_keras.settings import Pairs, Settings, flag, read_toml

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_log = logging.getLogger("ss_keras")

Model = Annotated[str, typer.Argument(help="A run folder, a .keras file or an export.")]
Beam = Annotated[int | None, typer.Option(help="1 is greedy search. By default, the model's own.")]
LengthPenalty = Annotated[
    float | None, typer.Option(help="Scores are divided by the length to this power. By default 1.")
]


@dataclasses.dataclass
class _Process:
    """What the launcher hands to each command."""

    load_tensorflow: Callable[[], None] = lambda: None
    began: float = dataclasses.field(default_factory=time.monotonic)


def _with_options(settings: type) -> Callable[[Callable], Callable]:
    """Gives a command one option for each field of `settings`, in place of its `**options`."""

    def decorate(command: Any) -> Callable:
        *parameters, _ = inspect.signature(command).parameters.values()
        for field in dataclasses.fields(settings):
            words = {"help": field.metadata["help"], "rich_help_panel": field.metadata["group"]}
            kind: Any = Annotated[field.type, typer.Option(**words)]
            parameters.append(
                inspect.Parameter(
                    field.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=field.default,
                    annotation=kind,
                )
            )
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def _read_config(context: typer.Context, path: Path | None) -> None:
    if path:
        context.default_map = read_toml(
            path, [field.name for field in dataclasses.fields(Settings)]
        )


Config = Annotated[
    Path | None,
    typer.Option(
        help="A TOML file of these options. Those given here win.",
        callback=_read_config,
        is_eager=True,
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(importlib.metadata.version("ss-keras"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Scheduled sampling for Keras 3, from two text files to a model in TF Serving."""


@app.command()
@_with_options(Settings)
def train(context: typer.Context, config: Config = None, **options: Any) -> None:
    """Train a model, or resume the run in --output."""
    settings = Settings(**options)
    if settings.output is None:
        raise InputError(f"Give {flag('output')}, the folder for this run.")
    data = settings.read_data()
    context.obj.load_tensorflow()
    from ss_keras import run_folder, training

    best = training.train(settings, settings.output, data, context.obj.began)
    _log.info(
        f"The best model is from step {best['step']}, with a greedy validation "
        f"{settings.monitor} of {best[f'val_{settings.monitor}']:.2f}."
    )
    print(settings.output / run_folder.MODEL)


@app.command()
def translate(
    context: typer.Context,
    model: Model,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    encoding: Annotated[str, typer.Option(help="The input's encoding. Output is UTF-8.")] = "utf-8",
) -> None:
    """Translate standard input: one line out for each line in."""
    context.obj.load_tensorflow()
    from ss_keras.translating import Translator

    # A stream of its own: Python aborts at exit if another thread is waiting on `sys.stdin`'s.
    stream = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    lines = read_lines(stream, "standard input", encoding)
    for translations in Translator(model, beam, length_penalty).translate(lines):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in translations).encode())
        sys.stdout.buffer.flush()


@app.command()
@_with_options(Pairs)
def evaluate(
    context: typer.Context,
    model: Model,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    tokenize: Annotated[
        str | None, typer.Option(help="BLEU's tokenizer: 13a, intl, zh, char or none.")
    ] = None,
    lowercase: Annotated[bool, typer.Option("--lowercase", help="Ignore letter case.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **options: Any,
) -> None:
    """Score a model's translations. A source on several rows has several references."""
    from ss_keras.scoring import score

    references = Pairs(**options).read().references()
    score(["a"], ["a"], tokenize=tokenize)  # Refuses a wrong name before the slow part.
    context.obj.load_tensorflow()
    from ss_keras.translating import Translator

    chunks = Translator(model, beam, length_penalty).translate(references)
    translations = [line for chunk in chunks for line in chunk]
    scores = score(translations, list(references.values()), tokenize=tokenize, lowercase=lowercase)
    if as_json:
        print(json.dumps({**dataclasses.asdict(scores), "sources": len(references)}))
        return
    print(f"BLEU               {scores.bleu:6.2f}  {scores.bleu_signature}")
    print(f"chrF               {scores.chrf:6.2f}  {scores.chrf_signature}")
    print(f"Word error rate    {scores.word_error_rate:6.2f}  (% of rows that match no reference)")
    print(f"Symbol error rate  {scores.symbol_error_rate:6.2f}")
    print(f"Length ratio       {scores.length_ratio:6.2f}")


@app.command()
def export(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A run folder or a .keras file.")],
    base: Annotated[str, typer.Argument(help="The folder that TF Serving watches.")],
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    max_length: Annotated[
        int | None, typer.Option(help="The most tokens in or out. By default, the model's own.")
    ] = None,
) -> None:
    """Write, verify and publish a SavedModel as the next version in BASE."""
    context.obj.load_tensorflow()
    from ss_keras import publishing, run_folder, storage

    opened = storage.load_model(run_folder.model_path(model), dtype="float32")
    penalty = 1.0 if length_penalty is None else length_penalty
    print(
        publishing.publish(
            opened, base, beam_size=beam, length_penalty=penalty, max_length=max_length
        )
    )


@app.command()
def verify(
    context: typer.Context,
    export: Annotated[str, typer.Argument(help="BASE for its newest version, or BASE/N.")],
) -> None:
    """Check an export by calling every signature, and print its manifest."""
    context.obj.load_tensorflow()
    from ss_keras import publishing

    print(json.dumps(publishing.verify(export), indent=2))


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` each time, since the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def main(arguments: list[str] | None = None, **process: Any) -> None:
    """Runs a command, and exits: with 2 for a mistake in the input, and 1 for a run that fails."""
    handler, level, propagate = _Stderr(), _log.level, _log.propagate
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    _log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _log.warning(f"Warning: {message}")
            app(arguments, prog_name="ss-keras", obj=_Process(**process))
    except (InputError, OSError, FloatingPointError) as error:
        _log.error(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)
        _log.propagate = propagate
