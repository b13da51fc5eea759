"""The public surface as it is, in the form of docs/reference.md. Run it to print that."""

import inspect
import textwrap

import typer

import ss_keras
from ss_keras import cli, presets, settings

# Keras's own protocols, which it calls and documents.
PROTOCOLS = ("on_", "get_", "from_config", "compile_from_config", "set_model", "make_train")
OVERRIDES = ("compile", "export")


def signature(name, function):
    found = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return name + str(found.replace(parameters=kept, return_annotation=found.empty))


def members(name, kind):
    """What a class of ours adds to those it inherits from other libraries."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ss_keras")]
    theirs = {member for base in kind.__mro__ if base not in ours for member in vars(base)}
    for member in sorted({member for base in ours for member in vars(base)}):
        if member.startswith(("_", *PROTOCOLS)) or (member in theirs and member not in OVERRIDES):
            continue
        value = getattr(kind, member)
        yield signature(f"{name}.{member}", value) if callable(value) else f"{name}.{member}"


def python(module=ss_keras, prefix=""):
    for name in module.__all__:
        value, name = getattr(module, name), prefix + name
        if inspect.ismodule(value):
            yield from python(value, f"{name}.")
            continue
        has_no_constructor = value in (ss_keras.Corpus, ss_keras.InputError)
        yield name if has_no_constructor else signature(name, value)
        is_a_form = prefix and value not in (ss_keras.feeding.Feed, ss_keras.schedules.Schedule)
        if inspect.isclass(value) and not is_a_form:
            yield from members(name, value)


def commands():
    everything = typer.main.get_command(cli.app).commands
    words = {
        name: [
            word if word.startswith("-") else word.upper()
            for parameter in command.params
            for word in (*parameter.opts, *parameter.secondary_opts)
        ]
        for name, command in everything.items()
    }
    if set(words["train"]) <= set(words["compare"]):
        words["compare"] = ["[train's]", *(w for w in words["compare"] if w not in words["train"])]
    return [" ".join(["ss-keras", name, *own]) for name, own in words.items()]


def choices():
    values = {"preset": presets.PRESETS, **settings._CHOICES}
    return [" ".join([settings.flag(name), *own]) for name, own in values.items()]


if __name__ == "__main__":
    for line in (*python(), *commands(), *choices()):
        print(textwrap.fill(line, 100, subsequent_indent="    ", break_on_hyphens=False))
