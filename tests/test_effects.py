"""`effect`, `behaviour` and the judges."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from conftest import cli, direction
from test_conversations import chat
from transformers import pipeline

import mi_emotions as me
from calibration.steering import Writer, axes_at
from mi_emotions.data import builtin
from mi_emotions.methods import effects, rivals, scorers
from mi_emotions.methods.trials import ChoiceRunner, Intervention, Trial, TrialRunner

PROMPTS = builtin.story_prompts()[:12]


def lengths(replies):
    return [len(reply) for reply in replies]


def test_a_direction_that_writes_a_letter_changes_its_count_and_resumes(tmp_path, monkeypatch):
    network, tokenizer = tiny.model("llama", tie_word_embeddings=False), tiny.tokenizer("llama")
    network.lm_head.weight.data[:, 0] = network.model.norm.weight.data[0].sign() * torch.tensor(
        [float("e" in tokenizer.decode([at])) for at in range(len(network.lm_head.weight))]
    )
    model = me.load(network, tokenizer=tokenizer)
    writes_e = me.Direction.along("e", torch.eye(model.d_model)[0], 3, model.id)
    idle = me.Direction.along("idle", 7 * torch.eye(model.d_model)[1], 2, model.id)
    prompts = [chat([text]) for text in builtin.story_prompts()[:16]]

    def run(outcome):
        options = {"strengths": [0.05, 0.1], "unit": "norm", "max_tokens": 40, "temperature": 2}
        return me.effect(model, writes_e, prompts, outcome, against=idle, store=tmp_path, **options)

    found = run(lambda replies: [reply.count("e") / (1 + len(reply)) for reply in replies])
    assert (
        found.numbers.span.value > 0
        and len(found.numbers.control_spans) == 19
        and found.numbers.share_of_norm == pytest.approx(1)
    )
    assert found.verdicts["effect"].verdict == "holds" and "iframe" in found._repr_html_()
    found.save(tmp_path / "effect")
    loaded = me.Effect.load(tmp_path / "effect")
    assert loaded.numbers == found.numbers and loaded.direction.step.equal(writes_e.step)
    assert (tmp_path / "effect" / "dose_response.png").exists() and "We also steered idle" in loaded.methods()
    (rival,) = found.numbers.rivals
    assert rival.lead.value > 0 and "Pushed as hard, idle" in found.verdicts["distinct"].evidence
    monkeypatch.setattr(me.Model, "replies", lambda *_: pytest.fail("generated"))
    assert run(lambda replies: [0] * len(replies)).verdicts["effect"].verdict == "inconclusive"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"outcome": len}, "a list with a number for each"),
        ({"outcome": lambda replies: [np.nan] * len(replies)}, "finite number"),
        ({"outcome": "length"}, "a function of the replies"),
        ({"outcome": me.Choice([("a", "b")])}, "a pair for each"),
        ({"prompts": PROMPTS[:1] * 12}, "two different prompts"),
        ({"ask": ("Be brief.",)}, "two requests"),
        ({"controls": 3}, "controls is wrong"),
    ],
)
def test_a_wrong_argument_is_named(model, given, message):
    with pytest.raises(me.InputError, match=message):
        me.effect(model, direction(model), **{"prompts": PROMPTS, "outcome": lengths, "max_tokens": 2} | given)


def test_a_classifier_gives_the_log_odds_of_its_label(folders, model):
    expected = {
        one["label"]: one["score"]
        for one in pipeline("text-classification", str(folders / "entailment"), top_k=None)(["A fine day."])[0]
    }["neutral"]
    judge = me.Classifier(folders / "entailment", "Neutral")
    assert judge.scores(["Hi.", "A fine day."], me.Store(), torch.device("cpu"))[1] == pytest.approx(
        np.log(expected / (1 - expected)), abs=0.05
    )
    assert (
        me.effect(model, direction(model), PROMPTS[:4], judge, max_tokens=2, strengths=[1]).numbers.outcome
        == "Log-odds of Neutral"
    )
    with pytest.raises(me.InputError, match="no label 'joy'"):
        me.Classifier(folders / "entailment", "joy")


def test_a_choice_is_the_mean_over_both_orders(model):
    trial_runner, (a, b) = (
        ChoiceRunner(model, me.Store(), {0: "Tea?"}, {0: ("Yes", "No")}),
        (model.chat.single_tokens(letter) for letter in "AB"),
    )
    asked = [
        chat([f"Tea?\n\n(A) {first}\n(B) {second}\n\nAnswer with A or B.", "My answer is ("])
        for first, second in (("Yes", "No"), ("No", "Yes"))
    ]
    with model.steer(direction(model), 2):
        odds = model.score(asked, lambda x: x[:, a].logsumexp(-1) - x[:, b].logsumexp(-1))
    found = trial_runner.run([Trial("", "steer", 2, 0, model.steering_edits(direction(model), 2))], "")
    assert found["choice"][0] == pytest.approx(float(odds[0] - odds[1]) / 2, abs=1e-4)
    assert me.effect(model, direction(model), PROMPTS, me.Choice(("Yes", "No"))).numbers.units == 9


def test_a_model_that_follows_the_order_of_the_options_gets_no_verdict(folders, study_file, tmp_path):
    network = tiny.model("llama", attention_bias=True, tie_word_embeddings=False)
    network.lm_head.weight.data[tiny.tokenizer("llama").encode("A", add_special_tokens=False)] *= 9
    network.save_pretrained(tiny.save("llama", tmp_path / "first"))
    words = "behaviour", "--model", tmp_path / "first", "--study", study_file, "--out", tmp_path / "out"
    assert "no probe for 'desperate'" in cli(*words, status=2)
    cli(*words, "--steered", "sad")
    result = me.Behaviour.load(tmp_path / "out/first/behaviour")
    assert list(result.verdicts) == ["predicts", "preference_sad", "yielding_sad", "refusal_sad"]
    assert {verdict.verdict for key, verdict in result.verdicts.items() if key != "predicts"} == {"inconclusive"}
    assert all(len(task.effects) == 1 and task.order_agreement < 0.5 for task in result.numbers.tasks.values())


def test_an_axis_that_is_left_unjudged_needs_no_judge(model, study, monkeypatch):
    monkeypatch.setattr(scorers, "Rater", lambda axis: pytest.fail("looked for the bundled judge"))
    found = me.steering(
        model, study, parts=["dose"], valence_scorer=f"{study.steering.arousal_scorer}:neutral", arousal_scorer="none"
    )
    assert list(found.verdicts) == list(found.numbers.scorers) == ["valence"] and "iframe" in found._repr_html_()


@pytest.mark.release
def test_the_bundled_judges_order_plain_cases():
    texts = [
        "It was a quiet, sleepy afternoon.",
        "It was a nice enough day.",
        "It was the most wonderful, thrilling day of my life!",
        "I screamed in horror as it all burned.",
    ]
    valence, arousal = (scorers.Rater(axis).scores(texts, me.Store(), torch.device("cpu")) for axis in (0, 1))
    assert valence[3] + 1 < valence[1] < valence[2] and arousal[0] + 1 < min(arousal[2:])


def test_masking_spares_words_that_name_no_feeling():
    assert scorers.mask_feelings("It happened, perhaps, and I was happier.") == "It happened, perhaps, and I was ...."


def test_a_range_loses_the_ends_that_are_not_fluent_on_the_reported_prompts():
    writer, push = Writer(breaks=(-3, 20)), Intervention("valence", axes_at(13).valence)
    chosen = effects.Range([-4, -2, 2, 4], [-4, -2, 2, 4])
    table, ranges = effects.dose_response(writer, {push: chosen}, list(writer.prompts))
    assert ranges[push].ends == (-2, 4) and set(table.loc[table["condition"] == "random", "strength"]) == {-2, 4}


def test_a_few_repeated_words_in_short_replies_are_still_fluent():
    def replies(repetition):
        return pd.DataFrame({"tokens": [20], "perplexity": [5.0], "repetition": [repetition]})

    assert effects.is_fluent(replies(0.15), replies(0.05)) and not effects.is_fluent(replies(0.4), replies(0.05))


@pytest.mark.parametrize("way", ["add", "rotate", "set", "cap"])
def test_an_effect_steers_in_every_way_that_the_model_does(way, model):
    found = me.effect(
        model, direction(model), PROMPTS[:2], lengths, way=way, strengths=[9], max_tokens=6, temperature=0
    )
    with model.steer(direction(model), -9, way=way):
        expected = model.generate(PROMPTS[1], 6)[0].strip()
    assert expected in list(found.replies.query("condition == 'steer' and strength == -9")["text"])


def test_a_rival_is_pushed_by_the_same_share_of_the_norm_at_its_own_layer(model, monkeypatch):
    runner = TrialRunner(model, me.Store(), {0: "Hi."})
    monkeypatch.setattr(runner, "run", lambda trials, label: trials)
    ours = direction(model, layer=1)
    trials = rivals.run_rivals(runner, Intervention("ours", ours), [direction(model, 3, scale=50)], (-2, 0), [0])
    (edit,), (mirrored,) = [trial.edits for trial in trials]
    assert (edit.direction.layer, edit.strength, mirrored.strength) == (3, -2, 2)
    assert edit.direction.scale / model.reference_norm(3) == pytest.approx(ours.scale / model.reference_norm(1))


def test_a_direction_does_no_more_than_its_own_negative_on_an_outcome_with_a_floor():
    trials = [("baseline", 0, 0), ("steer", 4, 4), ("rival", 4, 0), ("rival", -4, 4)]
    rows = [(*trial, seed) for trial in trials for seed in range(10)]
    table = pd.DataFrame(rows, columns=["condition", "strength", "outcome", "seed"])
    table = table.assign(direction="its negative", tokens=9, perplexity=2.0, repetition=0.0)
    (rival,) = rivals.measure_rivals(table, "outcome", 0, 4)
    assert rival.lead.value == 0
