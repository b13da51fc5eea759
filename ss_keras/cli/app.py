"""The `ss-keras` command: parsing, messages and exit codes.

What needs TensorFlow is imported inside the commands, so that help and mistakes come at once.
"""

import dataclasses
import inspect
import itertools
import json
import logging
import shlex
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from ss_keras import __version__
from ss_keras.cli.messages import Messages
from ss_keras.cli.startup import load_tensorflow
from ss_keras.errors import MAX_BEAM_SIZE, MAX_WAIT, InputError, check_number, log
from ss_keras.runs.merge_settings import overlay, recipe_settings, settings_for
from ss_keras.runs.settings import DATA, Pairs, Settings
from ss_keras.runs.settings_file import read_toml
from ss_keras.tokens.corpus import Corpus, read_lines
from ss_keras.tokens.corpus.lines import read_file
from ss_keras.tokens.scoring import mark_merged, score

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Model = Annotated[str, typer.Argument(help="A run folder, a .keras file or an export.")]
KerasModel = Annotated[Path, typer.Argument(help="A run folder or a .keras file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Version = Annotated[bool, typer.Option("--version", help="Print the version.")]
Beam = Annotated[
    int | None,
    typer.Option(help="The beam's width. 1 is greedy search. Default: the model's, usually 5."),
]
LengthPenalty = Annotated[
    float | None,
    typer.Option(help="Log-probabilities are divided by the length to this power. Default: 1."),
]


class _Command(typer.core.TyperCommand):
    def invoke(self, context: Any) -> Any:
        context.obj.context = context  # So that `Messages` knows this command's options.
        return super().invoke(context)


def _with_options(settings: type) -> Callable[[Callable], Callable]:
    """Gives a command one option for each field of `settings`, in place of its `**options`."""

    def decorate(command: Any) -> Callable:
        *parameters, rest = inspect.signature(command).parameters.values()
        types = get_type_hints(settings)  # without their ranges, which `settings` checks
        for field in dataclasses.fields(settings):
            words = {"help": field.metadata["help"], "rich_help_panel": field.metadata["group"]}
            kind: Any = Annotated[types[field.name], typer.Option(**words)]
            option = rest.replace(name=field.name, kind=rest.KEYWORD_ONLY, default=field.default)
            parameters.append(option.replace(annotation=kind))
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def _read_config(context: typer.Context, path: Path | None) -> None:
    if path:
        names = [str(parameter.name) for parameter in context.command.params]
        context.default_map = read_toml(path, [name for name in names if name != "config"])


Config = Annotated[
    Path | None,
    typer.Option(
        help="A TOML file of these options. Those given here win.",
        callback=_read_config,
        is_eager=True,
    ),
]


@app.callback(invoke_without_command=True)
def _root(version: Version = False) -> None:
    """Scheduled sampling for Keras 3, from two text files to a model in TF Serving."""
    if version:
        print(__version__)
        raise typer.Exit


@app.command(cls=_Command)
@_with_options(Settings)
def train(context: typer.Context, config: Config = None, **options: Any) -> None:
    """Train a model, or resume the run in --output."""
    began, typed = time.monotonic(), _typed_options(context, options)
    settings = settings_for(typed)
    if (folder := settings.output) is None:
        raise InputError("Give --output, the folder for this run.")
    corpus, valid = settings.read_data()
    _show_first_pair(corpus)
    load_tensorflow()
    from ss_keras.callbacks import checkpoint_file
    from ss_keras.runs import run_folder, runner
    from ss_keras.runs.defaults import Defaults

    stored = run_folder.stored_defaults(folder)
    defaults = (
        stored.extended(settings, corpus) if stored else Defaults.infer(settings, corpus, not valid)
    )
    settings = settings_for(typed, defaults.preset)
    data = (corpus, valid) if valid else defaults.hold_out(corpus)
    best = runner.train(settings, defaults, folder, data, began).best
    monitor = defaults.fill(settings).monitor
    result = f"a greedy validation {monitor} of {best[f'val_{monitor}']:.2f}"
    if best["step"]:
        kind = "kept" if defaults.keeps_latest or defaults.scores_start else "best"
        log.info(f"The {kind} model is from step {best['step']}, with {result}.")
    else:
        log.warning(
            f"Nothing beat the starting model significantly, so it is kept, with {result}. The "
            f"fine-tuned one is {folder / checkpoint_file.FILE_NAME}. More validation pairs can "
            "show a smaller gain."
        )
    print(folder / run_folder.MODEL)


def _show_first_pair(corpus: Corpus) -> None:
    """So that the user sees a header that was taken for data, or columns the wrong way round."""
    source, target = (f"{x[:100]}..." if len(x) > 100 else x for x in next(iter(corpus)))
    log.info(f"The first pair: {source!r} -> {target!r}")


def _open(model: Path) -> Any:
    load_tensorflow()
    from ss_keras.runs import run_folder

    return run_folder.open_model(model, dtype="float32")


def _typed_options(context: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Those of `options` that were typed, over those that stand in a settings file."""
    sources = {name: context.get_parameter_source(name).name for name in options}
    typed = {k: v for k, v in options.items() if sources[k] == "COMMANDLINE"}
    return overlay({k: v for k, v in options.items() if sources[k] == "DEFAULT_MAP"}, typed)


def _read_recipes(context: Any, texts: list[str]) -> dict[str, dict[str, Any]]:
    """Parses each `NAME: FLAGS` with the options of `train`."""
    command, recipes = context.parent.command.commands["train"], {}
    for text in map(str.strip, texts):
        name, colon, flags = (text, ":", text) if text.startswith("--") else text.partition(":")
        if not colon:
            raise InputError(f'A recipe is written "NAME: FLAGS", not {text!r}.')
        if (name := name.strip()) in recipes:
            raise InputError(f"Two recipes are named {name!r}.")
        try:
            words = shlex.split(flags)
        except ValueError as error:
            raise InputError(f"In the recipe {name!r}: {error}.") from None
        parsed = command.make_context("--recipe", words, parent=None)
        recipes[name] = _typed_options(parsed, parsed.params)
        recipes[name].pop("config", None)
    return recipes


@app.command(cls=_Command)
@_with_options(Settings)
def compare(
    context: typer.Context,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            help='"NAME: FLAGS", where FLAGS are options of train. Repeat it; the first is the '
            "baseline. Default: teacher forcing, the default schedule, and sequence-level training "
            "with and without its samples."
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many runs of each recipe, from --seed on.")] = 3,
    beam: Beam = None,
    test_source: Annotated[
        Path | None, typer.Option(help="Test sources, to score as well.")
    ] = None,
    test_target: Annotated[Path | None, typer.Option(help="Their targets.")] = None,
    test_pairs: Annotated[Path | None, typer.Option(help="Or a table of test pairs.")] = None,
    config: Config = None,
    **options: Any,
) -> None:
    """Train with several sets of options (recipes) and seeds, and say which set to use."""
    typed = _typed_options(context, options)
    shared = {k: v for k, v in typed.items() if k not in (*DATA, "output")}
    recipes = _read_recipes(context, recipe) if recipe else None
    recipe_settings(recipes, shared)  # Refuses a wrong one before the slow part.
    if (output := options["output"]) is None:
        raise InputError("Give --output, the folder for this comparison.")
    files = Settings(**{name: options[name] for name in (*DATA, "output")})
    (corpus, valid), test = files.read_data(), (test_source, test_target, test_pairs)
    _show_first_pair(corpus)
    test_corpus = files.read("test_", test) if any(test) else None
    load_tensorflow()
    from ss_keras.runs.compare import comparison, comparison_report
    from ss_keras.runs.defaults import Defaults

    data = (corpus, valid) if valid else Defaults().hold_out(corpus)
    results = comparison.compare(
        *data, output, recipes, seeds=seeds, test=test_corpus, beam_size=beam, **shared
    )
    print(comparison_report.text(results))
    log.info(f"\nSee {output / comparison.PAGE} and {output / comparison.RESULTS}.")


@app.command(cls=_Command)
@_with_options(Pairs)
def diagnose(
    model: KerasModel,
    max_pairs: Annotated[int, typer.Option(help="The most pairs to measure on.")] = 1000,
    plot: Annotated[Path | None, typer.Option(help="Draw into this PNG, SVG or PDF file.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure how much a model suffers from being fed its own tokens."""
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot takes a .png, .svg or .pdf file, not {plot}.")
    corpus, opened = Pairs(**options).read(), _open(model)
    from ss_keras import plots
    from ss_keras.tokens import diagnosis

    results = opened.diagnosis(corpus, check_number("max_pairs", max_pairs, 1, whole=True))
    print(json.dumps(results) if as_json else diagnosis.text(results))
    if plot:
        plots.diagnosis(results).savefig(plot)


@app.command(cls=_Command)
def translate(
    model: Model,
    file: Annotated[
        Path | None, typer.Argument(help="The lines to translate. Default: standard input.")
    ] = None,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    encoding: Annotated[str, typer.Option(help="The input's encoding. Output is UTF-8.")] = "utf-8",
    scores: Annotated[bool, typer.Option("--scores", help="Print JSON, with scores.")] = False,
    n_best: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_BEAM_SIZE, help="Print JSON, with the N best texts."),
    ] = None,
    align: Annotated[bool, typer.Option("--align", help="Print JSON, with attention.")] = False,
    given: Annotated[
        Path | None, typer.Option(help="Print JSON, with the scores of this file's translations.")
    ] = None,
) -> None:
    """Translate a file or standard input: one line out for each line in."""
    asked = [k for k, x in {"n_best": n_best, "align": align, "score": given}.items() if x]
    if len(asked) > 1:
        raise InputError("Give only one of --n-best, --align and --given.")
    targets = list(read_file(given, encoding)) if given else None
    if file and file != Path("-"):
        lines = read_file(file, encoding)
        lines = itertools.chain(list(itertools.islice(lines, 1)), lines)  # Fails before the wait.
    else:
        # A stream of its own: Python aborts at exit if another thread waits on `sys.stdin`'s.
        stream = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
        lines = read_lines(stream, "standard input", encoding)
    load_tensorflow()
    from ss_keras.cli.translate_stream import Translator

    opened = Translator(model, beam, length_penalty, (*asked, "serving_default")[0], n_best)
    chunks = opened.describe(lines, targets) if asked or scores else opened.translate(lines)
    for translations in chunks:
        sys.stdout.buffer.write("".join(f"{line}\n" for line in translations).encode())
        sys.stdout.buffer.flush()


@app.command(cls=_Command)
@_with_options(Pairs)
def evaluate(
    model: Model,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    tokenize: Annotated[
        str | None,
        typer.Option(help="BLEU's tokenizer: 13a, intl, zh, char or none. Default: by the script."),
    ] = None,
    lowercase: Annotated[bool, typer.Option("--lowercase", help="Ignore letter case.")] = False,
    merge: Annotated[
        bool, typer.Option(help="Take the rows of one source as one, with several references.")
    ] = True,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Score a model's translations."""
    corpus = Pairs(**options).read()
    _show_first_pair(corpus)
    references = corpus.references()
    score(["a"], ["a"], tokenize=tokenize)  # Refuses a wrong name before the slow part.
    load_tensorflow()
    from ss_keras.cli.translate_stream import Translator

    chunks = Translator(model, beam, length_penalty).translate(references)
    translations = dict(zip(references, itertools.chain.from_iterable(chunks), strict=True))
    rows: list[Any] = list(references.items() if merge else corpus)
    lines, targets = [translations[source] for source, _ in rows], [row[1] for row in rows]
    scores = score(lines, targets, tokenize=tokenize, lowercase=lowercase)
    scores = mark_merged(scores, len(corpus), len(rows))
    is_merged = len(rows) < len(corpus)
    if as_json:
        counts = {"rows": len(corpus), "sources": len(references), "merged": is_merged}
        print(json.dumps(dataclasses.asdict(scores) | counts))
        return
    print(f"BLEU                 {scores.bleu:6.2f}  {scores.bleu_signature}")
    print(f"chrF                 {scores.chrf:6.2f}  {scores.chrf_signature}")
    print(f"Sequence error rate  {scores.sequence_error_rate:6.2f}  (% of rows that are wrong)")
    print(f"Symbol error rate    {scores.symbol_error_rate:6.2f}")
    print(f"Character error rate {scores.character_error_rate:6.2f}")
    print(f"Length ratio         {scores.length_ratio:6.2f}")
    if is_merged:
        print(
            f"{len(corpus):,} rows were merged into {len(rows):,} sources, some with several "
            "references. --no-merge scores line by line."
        )


@app.command(cls=_Command)
def export(
    model: KerasModel,
    base: Annotated[str, typer.Argument(help="The folder that TF Serving watches.")],
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    max_length: Annotated[
        int | None,
        typer.Option(help="The most tokens in or out. Default: the model's, usually 250."),
    ] = None,
    split: Annotated[
        bool, typer.Option(help="Translate a text's sentences one by one, if the model learned so.")
    ] = True,
    max_wait: Annotated[
        float, typer.Option(help="Refuse a request that has queued for this many seconds.")
    ] = MAX_WAIT,
    batch_requests: Annotated[
        bool,
        typer.Option(
            help="Run callers' requests as one batch. It is faster under load, but a caller whose "
            "deadline passes fails the others in its batch."
        ),
    ] = False,
    xla: Annotated[
        bool,
        typer.Option(
            help="Answer a lone sentence sooner. The server needs --xla_cpu_compilation_enabled."
        ),
    ] = False,
) -> None:
    """Write, verify and publish a text model as the next version in BASE."""
    load_tensorflow(uses_gpu=False)
    opened, penalty = _open(model), 1.0 if length_penalty is None else length_penalty
    from ss_keras.serving.publishing import publish

    opened.splitter = opened.splitter if split else None
    options: dict[str, Any] = {"beam_size": beam, "length_penalty": penalty, "xla": xla}
    options |= {"max_length": max_length, "max_wait": max_wait, "batch_requests": batch_requests}
    print(publish(opened, base, **options))


@app.command(cls=_Command)
def verify(
    export: Annotated[str, typer.Argument(help="BASE for its newest version, or BASE/N.")],
) -> None:
    """Check an export by calling every signature, and print its manifest."""
    load_tensorflow(uses_gpu=False)
    from ss_keras.serving import publishing

    print(json.dumps(publishing.verify(export), indent=2))


def main(arguments: list[str] | None = None) -> None:
    """Runs a command, and exits: with 2 for a mistake in the input, and 1 for a run that fails."""
    handler, level, propagate = Messages(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning(f"Warning: {message}")
            app(arguments, prog_name="ss-keras", obj=handler)
    except (InputError, OSError, FloatingPointError, MemoryError) as error:
        log.error(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
