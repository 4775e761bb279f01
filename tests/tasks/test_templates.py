"""Tasks from a template, from scratch and through a tokenizer."""

import json
import warnings

import pytest
import torch

import cfinterp
from cfinterp import InputError, causal, experiments, hooks, metrics, tasks
from cfinterp.devices import seeded

NOUNS = [
    (w, w + "s")
    for w in ("guard", "doctor", "farmer", "author", "officer", "athlete", "taxi driver", "pilot")
]
NOUN, COIN = causal.Categorical([1] * len(NOUNS)), causal.Bernoulli(0.5)
WORLD = causal.Graph(noun=NOUN, number=COIN, noun_2=NOUN, number_2=COIN)
WORDS = {
    "subject": lambda noun, number: NOUNS[noun][number],
    "other": lambda noun_2, number_2: NOUNS[noun_2][number_2],
    "number": [" is", " are"],
}
pytestmark = pytest.mark.usefixtures("own_registry")


def agreement(text="The {subject} near the {other}", **words):
    return tasks.from_template("agreement", WORLD, text, answer="number", words=WORDS | words)


def test_the_prompts_say_what_the_nodes_are():
    batch = agreement("The {subject} near the {other}, the {subject}").sample(64)
    for row, labels in enumerate(batch.labels):
        node = {name: int(batch.latents[name][row]) for name in WORLD.nodes}
        subject, other = (
            NOUNS[node["noun"]][node["number"]],
            NOUNS[node["noun_2"]][node["number_2"]],
        )
        assert " ".join(labels[1:]).strip() == f"The {subject} near the {other} , the {subject}"
        at = {name: labels[place[row]] for name, place in batch.positions.items()}
        last = subject.split()[-1]
        assert at == {"subject": last, "other": other.split()[-1], "subject_2": last, "query": last}
    assert torch.equal(batch.targets, batch.latents["number"])


def test_equality_is_balanced_and_holds_prompts_out():
    task = tasks.make("hierarchical_equality")
    seen, fresh = task.training_batch(20_000, seeded("train"), 0.5), task.sample(4096)
    assert not {*map(tuple, seen.inputs.tolist())} & {*map(tuple, fresh.inputs.tolist())}
    a, b, c, d = (fresh.latents[name] for name in "abcd")
    assert torch.equal(fresh.targets, ((a == b) == (c == d)).long())
    assert [float(x.float().mean()) for x in (a == b, c == d, fresh.targets)] == pytest.approx(
        [0.5] * 3, abs=0.05
    )
    assert task.algorithms["graph"].variables == ("left", "right")
    pairs = task.pairs(64, "left")
    assert (pairs.answer != pairs.base.targets).all()
    assert torch.equal(pairs.base.inputs[:, 3:], pairs.source.inputs[:, 3:])


def test_the_bundled_run_holds_both_equalities():
    run = cfinterp.load("equality")
    assert run.evaluate(1024)["accuracy"].low > 0.98
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fitted pair")
        verdict = experiments.compare_algorithms(run, positions=["b", "d"], pairs=1024)
    assert verdict.winners == ["graph"] and (verdict.variables["score"] > 0.9).all()
    terms = experiments.explain(run, pairs=256).terms.query(
        "layer == 0 and trusted and term != '1'"
    )
    assert dict(zip(terms["position"], terms["term"], strict=True)) == {
        "b": "same(left)",
        "d": "same(right)",
    }


def test_a_users_equality_does_not_clash_with_the_bundled_one(tmp_path):
    digit = causal.Categorical([1] * 8)
    world = causal.Graph(a=digit, b=digit, c=digit, odd=lambda a, b, c: (a * b + c) % 2)
    tasks.from_template("equality", world, "{a} {b} {c} =", answer="odd")
    with pytest.warns(UserWarning, match="ended at chance"):
        run = cfinterp.train(
            "equality", tmp_path / "run", steps=1, lr=1e-9, muon_lr=1e-9, progress=False
        )
    assert (
        run.task.template.answer == "odd"
        and cfinterp.load("equality").task.template.answer == "same"
    )


def test_a_tokenizer_reads_the_whole_text(gpt2):
    task = agreement().for_model(gpt2)
    batch, decode = task.sample(32), gpt2.tokenizer.decode
    assert len(batch.read_at.unique()) > 1
    for row in range(32):
        ids, node = batch.inputs[row], {name: int(batch.latents[name][row]) for name in WORLD.nodes}
        subject = NOUNS[node["noun"]][node["number"]]
        assert decode(ids[1 : batch.positions["subject"][row] + 1]) == f"The {subject}"
        assert decode(batch.targets[row]) == WORDS["number"][node["number"]]
    assert task.evaluate(lambda b: hooks.predict(gpt2, b), 32)["accuracy"].value > 0.8


def test_classes_are_scored_among_the_candidates(gpt2):
    pairs = causal.swaps(agreement().for_model(gpt2), "graph", "number", 64)
    site, how = hooks.Site("resid_post", 11, "query"), {"method": "linear", "controls": False}
    among, top, gain = (
        hooks.align(gpt2, pairs, site, metric=m, **how)
        for m in (None, "top_token", metrics.logit_diff)
    )
    assert among.score.value > 0.8 > 0.5 > top.score.value and gain.score.value > 2
    assert [each.metric for each in (top, gain)] == ["top_token_accuracy", "logit_diff_gain"]
    assert hooks.swap_score(gpt2, pairs, top).value < 0.5


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ([" is", " antidisestablishment"], "tokens for this model"),
        ([" is", " is"], "the same token"),
    ],
)
def test_answers_that_one_token_cannot_give_are_refused(gpt2, answers, words):
    with pytest.raises(InputError, match=words):
        agreement(number=answers).for_model(gpt2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"text": "The {subjct} {other}"}, "subject"),
        ({"text": "no slot"}, "needs a slot"),
        ({"answer": "numbr"}, "number"),
        ({"words": WORDS | {"number": [" is"]}}, "2 classes"),
        ({"words": WORDS | {"other": lambda noun_3: ""}}, "noun_2"),
        ({"words": WORDS | {"other": lambda noun: NOUNS[noun + 1][0]}}, "IndexError"),
        ({"graph": WORLD.intervene(noun=causal.Normal())}, "are classes"),
    ],
)
def test_a_bad_template_is_refused(change, words):
    given = {"graph": WORLD, "text": "{subject} {other}", "answer": "number", "words": WORDS}
    with pytest.raises(InputError, match=words):
        tasks.from_template("bad", **given | change)


GYM = {
    "templates": ["The {who}{comma} then {v.verb} the {v.object}"],
    "label": "comma",
    "result_prepend_space": True,
    "labels": {"with": ["was"], "without": ["for", "to"]},
    "variables": {
        "who": ["cat", "dog", "owl"],
        "comma": {"with": [","], "without": [""]},
        "v.verb": ["ate", "read"],
        "v.object": ["fish", "book"],
    },
}


def test_causalgym_pairs_differ_in_the_label_alone(gpt2, tmp_path):
    (tmp_path / "gym.json").write_text(json.dumps({"toy": GYM}), "utf-8-sig")
    pairs = tasks.read_templates(tmp_path / "gym.json")["toy"].for_model(gpt2).pairs(32, "label")
    assert list(pairs.base.positions) == [
        "The",
        "who",
        "comma",
        "then",
        "v.verb",
        "the",
        "v.object",
        "query",
    ]
    for base, source, answer in zip(
        pairs.base.labels, pairs.source.labels, pairs.answer, strict=True
    ):
        one, other = "".join(base), "".join(source)
        assert one != other and one.replace(",", "") == other.replace(",", "")
        assert one.endswith(("ate the fish", "read the book"))
        assert (gpt2.tokenizer.decode(answer) == " was") == ("," in other)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not JSON"),
        ("[]", "a template for each"),
        (json.dumps({"toy": GYM | {"variables": {}}}), "'toy'"),
        (json.dumps({"toy": GYM | {"label": "coma"}}), "must name the slot"),
        (json.dumps({"toy": GYM | {"labels": dict.fromkeys(GYM["labels"], "was")}}), "a list for"),
    ],
)
def test_a_bad_causalgym_file_is_refused(tmp_path, text, words):
    (tmp_path / "gym.json").write_text(text)
    with pytest.raises(InputError, match=words):
        tasks.read_templates(tmp_path / "gym.json")


def test_an_answer_is_not_scored_by_a_blank_token(gpt2, tmp_path):
    first, *_ = labels = GYM["labels"]
    spaced = GYM | {"labels": labels | {first: [f" {word}" for word in labels[first]]}}
    (tmp_path / "gym.json").write_text(json.dumps({"toy": spaced}))
    with pytest.raises(InputError, match="it is blank"):
        tasks.read_templates(tmp_path / "gym.json")["toy"].for_model(gpt2).sample(2)


def test_a_rare_class_has_an_output():
    number = causal.Categorical([1] * 50)
    world = causal.Graph(a=number, b=number, c=number, s=lambda a, b, c: a + b + c)
    assert tasks.from_template("sum", world, "{a} {b} {c}", answer="s").spec.d_output == 148
