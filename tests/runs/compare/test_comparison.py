"""`compare`, on real runs and on made-up translations."""

import copy
import html.parser
import json
import random
import shlex
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from toy import TINY, assert_same_weights, command, toy_corpus, toy_pairs

from ss_keras.errors import InputError
from ss_keras.runs import runner, settings
from ss_keras.runs.compare import comparison, comparison_report, shared_runs
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.merge_settings import recipe_settings
from ss_keras.tokens import significance
from ss_keras.training import keras_file

MARKUP = "<script>alert(1)</script><img/src=x>&amp;"
RECIPES = {
    "plain": "--schedule none",
    "again": "--schedule none --patience 99",  # trained apart, to the same weights
    "late": "--schedule linear --floor 0.9 --decay-start 0.5",
    f"broken {MARKUP}": "--schedule none --learning-rate 1e-7",
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    for name, count, seed in (("train", 200, 0), ("valid", 80, 1)):
        rows = [f"{a} {MARKUP}\t{b}\n" for a, b in toy_pairs(count, seed)]
        (folder / f"{name}.tsv").write_text("".join(rows), "utf-8")
    data = ["--pairs", folder / "train.tsv", "--valid-pairs", folder / "valid.tsv"]
    shared = [*TINY, "--embedding-dim", 32, "--units", 32, "--dropout", 0, "--learning-rate", 0.01]
    shared += ["--steps", 200, "--validate-every", 100]
    recipes = [word for item in RECIPES.items() for word in ("--recipe", ": ".join(item))]
    arguments = ["compare", *data, *shared, *recipes, "--seeds", 1, "--beam", 2, "--output", folder]
    assert command(*arguments) == 0
    return folder, data, arguments, json.loads((folder / "comparison.json").read_text("utf-8"))


@pytest.mark.slow
def test_a_recipe_ties_with_itself_and_a_broken_one_is_worse(study):
    results = study[-1]
    assert len({recipe["runs"][0]["folder"] for recipe in results["recipes"]}) == len(RECIPES)
    assert [table["search"] for table in results["tables"]] == ["greedy", "beam"]
    for table in results["tables"]:
        found = {(d["recipe"], d["against"]): d["verdict"] for d in table["differences"]}
        assert found["again", "plain"] == "within noise"
        assert found[f"broken {MARKUP}", "plain"] == "worse"
    assert results["recommendation"]["recipe"] in ("plain", "late")


@pytest.mark.slow
def test_sequence_level_training_is_not_scored_by_the_run_that_it_forks_from(
    corpus, tmp_path, monkeypatch
):
    answers = [targets[0] for targets in corpus.references().values()]

    def train(chosen, defaults, folder, *_):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "metrics.jsonl").write_text(
            json.dumps({"step": 1, "tokens": 1, "teacher_forcing_probability": 1})
        )
        lines = answers if chosen.sentence_steps else ["wrong"] * len(answers)
        return SimpleNamespace(model=SimpleNamespace(translate=lambda *_, **__: lines))

    monkeypatch.setattr(runner, "train", train)
    monkeypatch.setattr(comparison_report, "page", lambda results: "")
    recipes = {"start": {}, "phase": {"sentence_steps": 5}}
    results = comparison.compare(corpus, corpus, tmp_path, recipes, seeds=1, schedule="none")
    assert results["recommendation"]["recipe"] == "phase"


def test_shared_sequence_level_options_leave_other_recipes_alone():
    shared = {"sentence_steps": 50, "sentence_score": "edit_distance"}
    chosen = recipe_settings(None, shared).values()
    assert [(s.sentence_steps, s.sentence_score) for s in chosen] == [
        *[(None, None)] * 2,
        *[(50, "edit_distance")] * 2,
    ]
    chosen = recipe_settings({"a": {}, "b": {"sentence_steps": 9}}, {"sentence_weight": 3})
    assert [s.sentence_weight for s in chosen.values()] == [None, 3]


def test_the_default_recipe_of_sampling_samples_even_under_a_shared_schedule_of_none():
    chosen = recipe_settings(None, {"schedule": "none"})
    assert [s.schedule for s in chosen.values()] == ["none", "linear", "none", "none"]
    with pytest.raises(InputError, match="takes no --feed"):
        recipe_settings(None, {"schedule": "none", "feed": "sample"})


@pytest.mark.slow
def test_a_signal_during_a_forks_save_is_not_lost(tmp_path, monkeypatch):
    save = keras_file.save_model

    def signal_and_save(model, *arguments):
        if model.optimizer.iterations.numpy():
            signal.raise_signal(signal.SIGTERM)
        save(model, *arguments)

    monkeypatch.setattr(keras_file, "save_model", signal_and_save)
    chosen = settings.Settings(epochs=1, embedding_dim=4, units=4, batch_size=8, xla=False)
    with pytest.raises(SystemExit):
        runner.train(chosen, Defaults(), tmp_path, (toy_corpus(40),) * 2, 0, pause_after=0.5)


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 99}', "Upgrade ss_keras"), ("[1", "is damaged")]
)
def test_a_newer_or_damaged_comparison_is_not_overwritten(corpus, tmp_path, text, message):
    (tmp_path / "comparison.json").write_text(text)
    with pytest.raises(InputError, match=message):
        comparison.compare(corpus, corpus, tmp_path)
    assert (tmp_path / "comparison.json").read_text() == text


def test_two_starting_models_of_one_name_are_two_runs(corpus, tmp_path):
    runs, folders = shared_runs.Runs(tmp_path, (corpus, corpus)), set()
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.keras").write_text(name)
        folders.add(runs.folder(settings.Settings(init_from=tmp_path / name / "model.keras")))
    assert len(folders) == 2


def test_a_whole_number_names_one_run_however_it_is_typed(corpus, tmp_path):
    runs = shared_runs.Runs(tmp_path, (corpus, corpus))
    whole, typed, other = (runs.folder(settings.Settings(floor=x)) for x in (0, 0.0, 0.5))
    assert whole == typed != other


@pytest.mark.slow
def test_a_fork_is_the_run_that_its_flags_give(study, tmp_path):
    folder, data, _, results = study
    assert len(list(folder.glob("runs/*-until-0.5"))) == 1
    late = results["recipes"][2]
    assert command("train", *data, *shlex.split(late["flags"]), "--output", tmp_path) == 0
    forked = folder / late["runs"][0]["folder"]
    assert_same_weights(forked / "checkpoint.keras", tmp_path / "checkpoint.keras")


@pytest.mark.slow
def test_a_second_start_trains_nothing_again(study, monkeypatch, capsys):
    folder, _, arguments, results = study
    monkeypatch.setattr(runner, "train", None)
    assert command(*arguments) == 0
    assert json.loads((folder / "comparison.json").read_text("utf-8")) == results
    out = capsys.readouterr().out
    assert "within noise" in out
    assert out.endswith(f"ss-keras train ... {results['recommendation']['flags']}\n")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.slow
def test_html_stays_text_on_a_page_that_needs_no_other_file(study):
    results = copy.deepcopy(study[-1])
    results["examples"][0]["translations"]["plain"] = results["recommendation"]["flags"] = MARKUP
    for text in (
        (study[0] / "comparison.html").read_text("utf-8"),
        comparison_report.page(results),
    ):
        page = Page(text)
        assert results["examples"][0]["source"].endswith(MARKUP)
        assert {results["examples"][0]["source"], f"broken {MARKUP}"} <= set(page.texts)
        assert not {"script", "link"} & {tag for tag, _ in page.tags}
        images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
        assert [image[:19] for image in images] == ["data:image/svg+xml;"] * 3


REFERENCES = [[target] for _, target in toy_pairs(300)]


def noisy(rate, seed, rows=None):
    rng = random.Random(seed)
    return [
        " ".join("x" if rng.random() < rate else word for word in row.split())
        for (row,) in REFERENCES[:rows]
    ]


@pytest.mark.parametrize("monitor", ["bleu", "symbol_error_rate"])
def test_noise_wins_nothing_and_a_real_gain_is_recommended(monitor):
    rates = {"base": 0.2, "other seeds": 0.2, "worse": 0.4, "better": 0.1}
    outputs = {
        name: [noisy(rate, f"{name}{seed}") for seed in range(3)] for name, rate in rates.items()
    }
    table = comparison._judge(outputs, REFERENCES, monitor)
    verdicts = [d["verdict"] for d in table["differences"] if d["against"] == "base"]
    assert verdicts == ["within noise", "worse", "better"]
    assert comparison._recommend(table, monitor) == "better"
    del outputs["better"]
    assert comparison._recommend(comparison._judge(outputs, REFERENCES, monitor), monitor) == "base"


def test_one_lucky_seed_is_no_win():
    assert significance.verdict([5.0, -0.1, 0.2], p=0.001) == "within noise"
    assert significance.verdict([5.0, 0.1, 0.2], p=0.001) == "within noise"
    assert significance.verdict([0.9, 1.0, 1.2], p=0.001) == "better"
    assert significance.verdict([0.9, 1.0, 1.2], p=0.2) == "within noise"


@pytest.mark.parametrize(("seeds", "t"), [(2, 12.706), (3, 4.303), (10, 2.262)])
def test_the_t_test_meets_the_printed_tables(seeds, t):
    noise = np.arange(seeds) - (seeds - 1) / 2
    gains = noise + t * noise.std(ddof=1) / seeds**0.5
    assert significance.p_over_seeds(gains.tolist()) == pytest.approx(0.05, abs=1e-3)
    assert significance.p_over_seeds([0.0] * seeds) == 1


@pytest.mark.parametrize(
    ("metric", "trials", "least", "most"),
    [("bleu", 200, 3, 17), ("symbol_error_rate", 1000, 35, 65)],
)
def test_equally_good_systems_differ_in_one_trial_of_twenty(
    metric, trials, least, most, monkeypatch
):
    monkeypatch.setattr(significance, "_TRIALS", 99)
    found = sum(
        significance.p_value(
            *([noisy(0.2, f"{trial}{name}", 80)] for name in "ab"), REFERENCES[:80], metric
        )
        <= 0.05
        for trial in range(trials)
    )
    assert least <= found <= most


def test_p_is_two_sided():
    # Of the 32 ways to share five rows out, two give all of them to one system.
    right, wrong, references = [["a"] * 5], [["b"] * 5], [["a"]] * 5
    for pair in ((right, wrong), (wrong, right)):
        p = significance.p_value(*pair, references, "sequence_error_rate")
        assert p == pytest.approx(2 / 32, abs=0.015)
    assert significance.p_value(right, right, references, "chrf") == 1
