"""Defaults follow the data, and a stored run keeps those that it began with."""

import dataclasses
import json
import random
import string
import types
from pathlib import Path

import pytest
from toy import command, metrics, toy_corpus, toy_model

import ss_keras
from ss_keras.ops import cpu_tuning
from ss_keras.runs import building, run_folder, runner
from ss_keras.runs.compare.shared_runs import Runs
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.merge_settings import as_flags, recipe_settings, settings_for
from ss_keras.runs.settings import Settings
from ss_keras.text import presets
from ss_keras.text.loading import load_model
from ss_keras.tokens import text_kind
from ss_keras.tokens.scoring import MONITORS
from ss_keras.training import planning


def word(rng, letters=string.ascii_lowercase):
    return "".join(rng.choices(letters, k=rng.randint(3, 9)))


def sentence(rng):
    return " ".join(word(rng) for _ in range(rng.randint(6, 16)))


def spelled(rng):
    return (text := word(rng)), " ".join(text.upper())


KINDS = {
    "forms": lambda rng: (f"{word(rng)} V;PST", word(rng)),
    "phrases": lambda rng: (f"{word(rng)} V PST 1 SG", f"en ole {word(rng)}"),
    "paradigms": lambda rng: (
        f"{rng.choice(['amare', 'videre'])} T;{rng.randint(1, 50)}",
        word(rng),
    ),
    "tags": lambda rng: (
        f"{word(random.Random(rng.randint(1, 20)))} V {rng.choice('abcd')} {rng.randint(1, 3)}",
        word(rng),
    ),
    "phonemes": spelled,
    "titles": lambda rng: (sentence(rng), word(rng)),
    "sentences": lambda rng: (sentence(rng), sentence(rng)),
    "chinese": lambda rng: (sentence(rng), word(rng, "小猫喜欢牛奶我们") * 2),
}


def made(kind, count):
    rng = random.Random(0)
    return ss_keras.Corpus.from_lists(*zip(*(KINDS[kind](rng) for _ in range(count)), strict=True))


@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.parametrize(
    ("kind", "vocabularies", "monitor"),
    [
        ("forms", ("characters", "characters"), "character_error_rate"),
        ("phrases", ("characters", "characters"), "character_error_rate"),
        ("paradigms", ("characters", "characters"), "character_error_rate"),
        ("tags", ("characters", "characters"), "character_error_rate"),
        ("phonemes", ("characters", "symbols"), "symbol_error_rate"),
        ("titles", ("subwords", "characters"), "character_error_rate"),
        ("sentences", ("subwords", "subwords"), "bleu"),
        ("chinese", ("subwords", "subwords"), "bleu"),
    ],
)
def test_the_vocabularies_and_the_monitor_follow_the_text(kind, vocabularies, monitor, count):
    corpus = made(kind, count)
    assert text_kind.infer_vocabularies(list(corpus), count) == vocabularies
    assert Defaults.infer(Settings(), corpus).monitor == monitor
    assert ss_keras.TranslationScore(corpus).monitor == monitor


def test_many_phrases_get_subwords_but_many_words_are_still_spelled():
    assert text_kind.infer_vocabularies(list(made("phrases", 99)), 10**6)[0] == "subwords"
    assert text_kind.infer_vocabularies(list(made("phonemes", 99)), 10**6)[0] == "characters"


def test_little_text_gets_a_longer_run_unless_a_length_is_given():
    def length(kind, count, **options):
        settings = Settings(**options)
        settings = Defaults.infer(settings, made(kind, count)).fill(settings)
        return settings.epochs, settings.validate_every

    assert length("forms", 200) == (200, 125)
    assert length("forms", 201) == length("phrases", 1000) == (60, 125)
    assert length("sentences", 100) == (60, 125)
    assert length("forms", 100, epochs=3) == (3, None)
    assert length("forms", 100, steps=3) == (None, None)
    assert length("forms", 19_900) == (12, None)
    assert length("sentences", 3000) == (38, None)


def test_very_few_words_get_ten_batches_and_more_dropout_unless_a_length_is_given():
    def chosen(kind, count, **options):
        settings = Settings(**options)
        defaults = Defaults.infer(settings, made(kind, count))
        return defaults.fill(settings).batch_size, defaults.model.get("dropout")

    assert [chosen("forms", count) for count in (5, 101, 200)] == [(n, 0.45) for n in (1, 11, 20)]
    assert chosen("forms", 100, batch_tokens=99) == (None, 0.45)
    assert chosen("forms", 201) == chosen("sentences", 100) == (None, None)
    assert chosen("forms", 100, epochs=3) == chosen("forms", 100, preset="paddle") == (None, None)


def test_python_chooses_the_same_vocabularies_and_says_so(caplog):
    def lengths(**options):
        model = ss_keras.Seq2Seq.from_corpus(made("phonemes", 100), units=4, **options)
        sides = ((model.source_tokenizer, "abc"), (model.target_tokenizer, "A B C"))
        return [len(tokenizer.tokenize([text])[0]) for tokenizer, text in sides]

    assert lengths() == [3, 3]
    assert "characters for the source, and symbols for the target" in caplog.text
    assert lengths(shared_vocabulary=True) == lengths(target_vocabulary="characters") == [3, 5]


@pytest.mark.parametrize(("kind", "count"), [("forms", 90), ("forms", 300), ("sentences", 300)])
def test_python_and_the_command_choose_alike(kind, count):
    def assert_alike(model, corpus, settings):
        settings = Defaults.infer(settings, corpus).fill(settings)
        dataset = model.make_dataset(corpus)
        assert len(dataset) == len(building.dataset(model, settings, corpus))
        with planning.planned_run(model, dataset, {"callbacks": [], "epochs": None}) as run:
            assert run.epochs == settings.epochs

    corpus = made(kind, count)
    model = ss_keras.Seq2Seq.from_corpus(corpus)
    by_command = building.new_model(Settings(), Defaults.infer(Settings(), corpus), corpus)
    assert model.architecture == by_command.architecture
    model.compile(jit_compile=False)
    assert_alike(model, corpus, Settings())
    # Once it is trained, and also after loading, only other pairs fine-tune it.
    model = ss_keras.Seq2Seq.from_config(model.get_config())
    model.decoder.output_bias.assign(model.decoder.output_bias + 1)
    model.compile(jit_compile=False)
    assert_alike(model, corpus, Settings())
    assert_alike(model, made(kind, 200), Settings(init_from="old"))


def test_fine_tuning_holds_out_enough_to_decide():
    corpus = made("sentences", 200)
    held_out = (
        len(Defaults.infer(settings, corpus).hold_out(corpus)[1])
        for settings in (Settings(), Settings(init_from="old"))
    )
    assert list(held_out) == [10, 50]
    assert Defaults.infer(Settings(init_from="old"), corpus).epochs == 24


@pytest.mark.slow
def test_a_run_says_what_it_chose_and_keeps_it_when_the_defaults_change(
    tmp_path, monkeypatch, capsys
):
    def scripted(*_):
        return types.SimpleNamespace(**dict.fromkeys([*MONITORS, "length_ratio"], next(errors)))

    errors = iter(range(50, 60))
    monkeypatch.setattr("ss_keras.tokens.translation_score.score", scripted)
    monkeypatch.setattr("ss_keras.tokens.significance.p_value", lambda *_: 0.5)
    rows = [f"{a}\t{b}\n" for a, b in made("forms", 20)]
    (tmp_path / "a.tsv").write_text("".join(["lemma\tform\n", *rows]))
    run = tmp_path / "run"
    train = ("train", "--pairs", tmp_path / "a.tsv", "--units", 4, "--no-xla", "--output", run)
    assert command(*train, "--epochs", 1) == 0
    err = capsys.readouterr().err
    chosen = ("characters", "--embedding-dim 64", "--schedule linear --floor 0.0")
    shown = "The first pair: {!r} -> {!r}".format(*rows[0].strip().split("\t"))
    for words in (shown, *chosen):
        assert words in err
    before = json.loads((run / "run.json").read_text())

    other = presets.Preset(learning_rate=1, batch_size=1, run={"schedule": "none", "floor": None})
    monkeypatch.setitem(presets.PRESETS, "default", other)
    monkeypatch.setattr(text_kind, "infer_monitor", lambda targets: "chrf")
    assert command(*train, "--epochs", 2) == 0
    before["settings"]["epochs"] = 2
    assert json.loads((run / "run.json").read_text()) == before
    first, second = metrics(run)
    assert second["step"] == 2 * first["step"]
    # One held-out row cannot show that the first model is better.
    assert load_model(run / "model.keras").sampling_flags.counts.batches == second["step"]


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("sentences", {}, (60, 128, "muon")),
        ("sentences", {"target_vocabulary": "characters"}, (22, None, None)),
        ("sentences", {"source_vocabulary": "characters"}, (60, 128, "muon")),
        ("sentences", {"preset": "paddle"}, (60, None, None)),
        ("forms", {}, (60, 128, None)),
        ("forms", {"target_vocabulary": "subwords"}, (60, 128, "muon")),
        ("forms", {"target_vocabulary": "own.model"}, (60, 128, "muon")),
        ("forms", {"vocabulary_size": 300}, (60, 128, "muon")),
        ("forms", {"source_vocabulary": "subwords", "shared_vocabulary": True}, (60, 128, "muon")),
    ],
)
def test_the_length_and_the_width_follow_the_vocabulary_that_is_used(kind, options, expected):
    defaults = Defaults.infer(Settings(**options), made(kind, 1000))
    assert (defaults.epochs, *map(defaults.model.get, ("units", "usual_optimizer"))) == expected


def test_a_short_run_gets_less_dropout_and_a_given_rate_wins():
    corpus = made("sentences", 300)

    def rates(**options):
        settings = Settings(**options)
        built = building.new_model(settings, Defaults.infer(settings, corpus), corpus).architecture
        if "steps" not in options:
            assert built == ss_keras.Seq2Seq.from_corpus(corpus, **options).architecture
        return built.source_dropout, built.output_dropout

    assert [rates(epochs=1), rates(epochs=12), rates()] == [(0, 0), (0.15, 0.09), (0.26, 0.16)]
    assert rates(steps=3) == (0, 0)
    assert rates(dropout=0.4) == (0.4, 0.4)


def test_bfloat16_is_the_default_for_sentences_where_the_processor_has_it(monkeypatch):
    monkeypatch.setattr(cpu_tuning, "prefers_bfloat16", lambda: True)
    corpus = made("sentences", 60)

    def policy(**options):
        return ss_keras.Seq2Seq.from_corpus(corpus, **options).dtype_policy.name

    assert [policy(), policy(dtype="float32")] == ["mixed_bfloat16", "float32"]
    assert Defaults.infer(Settings(), corpus).fill(Settings()).precision == "bfloat16"
    assert Defaults().fill(Settings()).precision == "float32"  # A stored run keeps its own.


@pytest.mark.parametrize(
    ("kind", "count", "options", "steps"),
    [
        ("sentences", 2000, {}, 400),
        ("sentences", 2000, {"floor": 0.9}, 400),
        ("sentences", 2000, {"sentence_steps": 7}, 7),
        ("sentences", 2000, {"sentence_steps": 0}, None),
        ("sentences", 2000, {"schedule": "none"}, None),
        ("sentences", 2000, {"epochs": 2}, None),
        ("sentences", 2000, {"preset": "paddle"}, None),
        ("sentences", 2000, {"init_from": "old"}, None),
        ("sentences", 1999, {}, None),
        ("sentences", 10_001, {}, None),
        ("chinese", 2000, {}, None),  # Its targets are short.
    ],
)
def test_some_thousands_of_long_sentences_end_with_sequence_level_steps(
    kind, count, options, steps
):
    defaults = Defaults.infer(settings_for(options), made(kind, count))
    assert settings_for(options, defaults.preset).sentence_steps == steps


def test_a_recipe_keeps_the_default_sequence_level_steps_or_says_that_it_has_none():
    chosen = Defaults.infer(Settings(), made("sentences", 2000)).preset
    recipes = {"none": {"sentence_steps": 0}, "default": {}, "few": {"sentence_steps": 5}}
    found = recipe_settings(recipes, {}, lambda own: settings_for(own, chosen))
    flags = [as_flags(settings, chosen) for settings in found.values()]
    assert flags == [f"--sentence-steps {steps}" for steps in (0, 400, 5)]


@pytest.mark.parametrize(("shared", "steps"), [({}, 400), ({"sentence_steps": 9}, None)])
def test_a_comparison_without_recipes_tries_the_defaults_too(shared, steps):
    found = recipe_settings(None, shared, lambda own: settings_for(own, {"sentence_steps": 400}))
    assert getattr(found.get("default"), "sentence_steps", None) == steps
    assert "default" not in recipe_settings(None, shared)


def test_sequence_level_steps_are_announced_and_can_be_dropped_until_they_begin(
    tmp_path, monkeypatch
):
    data, defaults = (toy_corpus(), toy_corpus(5)), Defaults({"sentence_steps": 400})
    begun, without = (settings_for(x, defaults.preset) for x in ({}, {"sentence_steps": 0}))
    assert "--sentence-steps 400" in runner._describe_choices(begun, begun, defaults)
    assert "--sentence-steps" not in runner._describe_choices(without, without, defaults)
    run_folder.write_manifest(tmp_path, run_folder.describe(begun, defaults, *data))
    monkeypatch.setattr(run_folder.checkpoint_file, "read_state", lambda *_: {"step": 1})
    manifest = run_folder.describe(without, defaults, *data)
    assert run_folder.resumes(tmp_path, without, manifest)
    (tmp_path / run_folder.SEQUENCE_LEVEL.format(1)).mkdir()
    with pytest.raises(ss_keras.InputError, match="--sentence-steps was 400"):
        run_folder.resumes(tmp_path, without, manifest)


def test_each_length_in_a_comparison_gets_its_own_dropout(tmp_path):
    data = made("sentences", 300), made("sentences", 10)
    trial = Settings(epochs=1)
    manifest = run_folder.describe(trial, Defaults.infer(trial, data[0]), *data)
    (tmp_path / "seed-0-trial").mkdir()
    run_folder.write_manifest(tmp_path / "seed-0-trial", manifest)
    runs = Runs(tmp_path, data)
    rates = [runs.defaults(Settings(epochs=x)).dropouts["source_dropout"] for x in (12, 1, 60)]
    assert rates == [0.15, 0, 0.26]


def test_a_recipe_that_names_the_usual_length_gets_the_defaults_of_its_flags(tmp_path):
    data = made("forms", 100), made("forms", 10)
    usual = Defaults.infer(Settings(), data[0])
    recipes = Settings(), Settings(epochs=usual.epochs), Settings(epochs=3)
    expected = [Defaults.infer(recipe, data[0]) for recipe in recipes]
    assert expected[0] != expected[1]
    for _ in ("begun", "started again"):
        runs = Runs(tmp_path, data)
        assert list(map(runs.defaults, recipes)) == expected
        for recipe, defaults in zip(recipes, expected, strict=True):
            folder = runs.folder(recipe)
            folder.mkdir(exist_ok=True)
            run_folder.write_manifest(folder, run_folder.describe(recipe, defaults, *data))


def test_a_comparison_of_format_1_can_take_another_run():
    stored = Defaults(
        **run_folder.read_manifest(Path(__file__).parents[1] / "stored/1/run")["defaults"]
    )
    built = building.new_model(Settings(), stored, made("sentences", 30)).architecture
    assert (built.units, built.usual_optimizer, built.source_dropout) == (256, "annealed", 0.25)


def test_a_program_resumes_for_more_epochs_and_on_another_processor(tmp_path, monkeypatch):
    corpus = made("sentences", 4)
    for planned, epochs in ((1, 1), (12, 2)):
        monkeypatch.setattr(cpu_tuning, "prefers_bfloat16", lambda first=epochs == 1: first)
        model = ss_keras.Seq2Seq.from_corpus(corpus, units=4, epochs=planned, text_rules=False)
        model.compile(run_eagerly=True)
        dataset = model.make_dataset(corpus, batch_size=4)
        done = model.fit(
            dataset, epochs=epochs, callbacks=[ss_keras.Checkpoint(tmp_path)], verbose=0
        )
    assert (done.epoch, model.architecture.source_dropout) == ([1], 0.15)


@pytest.mark.slow
def test_a_run_that_is_made_longer_gets_more_dropout(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in made("sentences", 8)))
    train = ("train", "--pairs", tmp_path / "a.tsv", "--units", 4, "--no-xla", "--batch-size", 8)
    for epochs, rate in ((1, 0), (3, 0.05)):
        assert command(*train, "--epochs", epochs, "--output", tmp_path / "run") == 0
        assert load_model(tmp_path / "run/checkpoint.keras").architecture.source_dropout == rate


def test_a_model_with_bfloat16_weights_translates():
    assert len(toy_model(toy_corpus(8), dtype="bfloat16").translate(["eins"])) == 1


def test_a_rate_changes_only_the_rate_of_fine_tuning_and_a_stored_run_keeps_its_optimizer():
    settings = Settings(init_from="old", learning_rate=0.5, xla=False)
    model, defaults = toy_model(toy_corpus(8)), Defaults.infer(settings, made("forms", 9))
    stored = {k: v for k, v in dataclasses.asdict(defaults).items() if k != "optimizer_takes_rate"}
    for chosen, expected in ((defaults, (5e-3, 0)), (Defaults(**stored), (1e-7, 0.05))):
        building.compile_model(model, settings, chosen)
        assert (model.optimizer.epsilon, model.optimizer.matrix_decay) == expected
        assert float(model.optimizer.learning_rate) == 0.5


def test_each_recipe_of_a_comparison_gets_the_defaults_of_its_own_vocabulary(tmp_path):
    runs = Runs(tmp_path, (made("sentences", 1000), made("sentences", 10)))
    recipes = Settings(), Settings(target_vocabulary="characters")
    assert [runs.defaults(recipe).epochs for recipe in recipes] == [60, 22]
