"""`compare`, on real runs and on made-up translations."""

import copy
import html.parser
import json
import random
import shlex

import pytest
from sacrebleu.metrics import BLEU
from sacrebleu.significance import PairedTest
from toy import TINY, assert_same_weights, command, toy_pairs

from ss_keras import comparison, comparison_report, significance, training

MARKUP = "<script>alert(1)</script><img/src=x>&amp;"
RECIPES = {
    "plain": "--schedule none",
    "again": "--schedule none",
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
    arguments = ["compare", *data, *shared, *recipes, "--seeds", 1, "--beam", 1, "--output", folder]
    assert command(*arguments) == 0
    return folder, data, arguments, json.loads((folder / "comparison.json").read_text("utf-8"))


def test_a_recipe_ties_with_itself_and_a_broken_one_is_worse(study):
    (table,) = study[-1]["tables"]
    found = {d["recipe"]: d for d in table["differences"] if d["against"] == "plain"}
    assert (found["again"]["verdict"], found["again"]["p_value"]) == ("within noise", 1)
    assert found[f"broken {MARKUP}"]["verdict"] == "worse"
    assert study[-1]["recommendation"]["recipe"] in ("plain", "late")


def test_a_fork_is_the_run_that_its_flags_give(study, tmp_path):
    folder, data, _, results = study
    assert len(list(folder.glob("runs/*-until-0.5"))) == 1
    late = results["recipes"][2]
    assert command("train", *data, *shlex.split(late["flags"]), "--output", tmp_path) == 0
    forked = folder / late["runs"][0]["folder"]
    assert_same_weights(forked / "checkpoint.keras", tmp_path / "checkpoint.keras")


def test_a_second_start_trains_nothing_again(study, monkeypatch, capsys):
    folder, _, arguments, results = study
    monkeypatch.setattr(training, "train", None)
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


def noisy(rate, seed):
    rng = random.Random(seed)
    return [
        " ".join("x" if rng.random() < rate else word for word in row.split())
        for (row,) in REFERENCES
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


def test_with_one_seed_p_is_sacrebleus():
    first, second = noisy(0.2, 0), noisy(0.19, 1)
    bleu = BLEU(references=[[row for (row,) in REFERENCES]])
    _, found = PairedTest([("a", first), ("b", second)], {"BLEU": bleu}, None, "bs")()
    p = significance.p_value([first], [second], REFERENCES, "bleu")
    assert p == pytest.approx(found["BLEU"][1].p_value)
