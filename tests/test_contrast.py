"""The anchor score, the flip test and the depth statistics."""

import json

import numpy as np
import pytest
import tiny
import torch
from scipy import stats

import mi_emotions as me
from calibration.models import ANCHORS, planted_model
from mi_emotions.data import builtin
from mi_emotions.experiments.flip.run import count_flips
from mi_emotions.experiments.patching.verdicts import verdicts
from mi_emotions.methods import depth, statistics
from mi_emotions.methods.onset import differing_spans, find_onsets
from mi_emotions.models.chat import Prompt


def curves(good, bad, seed=0, triples=60):
    """Noisy recovery curves over 32 layers, half-way at these layers. Good gaps are positive and bad negative."""
    random = np.random.default_rng(seed)
    middles = np.array([good, bad]) + random.normal(0, 1.5, (triples, 2))
    gaps = random.uniform(1, 3, (triples, 2)) * [1, -1]
    shares = 1 / (1 + np.exp(middles[..., None] - np.arange(32)))
    return gaps[..., None] * (shares + random.normal(0, 0.03, shares.shape)), gaps


def test_curves_shifted_in_depth_hold():
    found = depth.compare_depths(*curves(20, 6), 0.25)
    assert (found.earlier, found.early) == ("holds", "holds")
    assert found.difference.value == pytest.approx(14 / 32, abs=0.02)
    late = depth.compare_depths(*curves(24, 20), 0.25)
    assert (late.earlier, late.early) == ("holds", "does not hold")


def test_mirror_image_curves_do_not_hold_though_the_signed_reading_is_significant():
    effects, gaps = curves(20, 20)
    assert depth.compare_depths(effects, gaps, 0.25).earlier == "does not hold"
    assert stats.mannwhitneyu(*effects.argmax(-1).T, alternative="greater").pvalue < 1e-10


@pytest.mark.parametrize("middles", [(20, 6), (20, 20), (6, 20)])
def test_negating_the_score_changes_nothing(middles):
    effects, gaps = curves(*middles)
    assert depth.compare_depths(effects, gaps, 0.25) == depth.compare_depths(-effects, -gaps, 0.25)


def test_half_recovery_interpolates():
    effects = np.array([[[0, 0.5, 1.5, 2], [0, 0, 0, 0]], [[2, 2, 2, 2], [0, -1, -2, -2]]])
    assert depth.half_recovery(effects, np.array([[2, -2], [2, -2]])).tolist() == [[1.5, 3.5], [0, 1]]


def test_the_flip_null_is_25_percent_for_independent_signs_and_0_for_a_topic_detector():
    random = np.random.default_rng(0)
    independent = count_flips(random.normal(size=(400, 2)))
    assert independent.null_rate == pytest.approx(0.25, abs=0.04) and independent.p > 0.05
    assert count_flips(random.normal(size=(50, 1)).repeat(2, 1)).null_rate == 0
    assert count_flips(np.array([[1.0, -1.0]] * 10)).p == pytest.approx(2**-10)


def test_intervals_resample_whole_units():
    values = np.repeat(np.random.default_rng(0).normal(size=8), 50)
    by_row, by_unit = statistics.mean(values), statistics.mean(values, np.repeat(range(8), 50))
    assert by_unit.high - by_unit.low > 5 * (by_row.high - by_row.low)
    assert statistics.correlation(values[::50], values[::50] ** 3, ranks=True).value == pytest.approx(1)


def test_gaps_equal_the_papers_score_on_transformers(model):
    network, tokenizer, study = tiny.model("llama"), tiny.tokenizer("llama"), me.Study()

    def score(text):
        with torch.no_grad():
            logp = (
                network(torch.tensor([model.chat.prompt(text, study.system_prompt).ids])).logits[0, -1].log_softmax(-1)
            )
        sides = []
        for words in study.anchor_words()["alt1"]:
            forms = [
                [tokenizer.encode(f, add_special_tokens=False) for f in (w, w.title(), f" {w}", f" {w.title()}")]
                for w in words
            ]
            singles = [[ids[0] for ids in spellings if len(ids) == 1] for spellings in forms]
            sides.append(np.mean([float(logp[ids].logsumexp(0)) for ids in singles if ids]))
        return sides[0] - sides[1]

    triples = builtin.triples()[:2]
    result = me.flip_test(model, triples=triples)
    expected = [score(text) - score(triple.neutral) for triple in triples for text in (triple.good, triple.bad)]
    assert result.gaps["gap_alt1"].tolist() == pytest.approx(expected, abs=1e-4)
    assert result.figures["sets"]["alt1"]["dropped"] == ["overjoyed"]
    assert any("overjoyed" in note for note in result.record.notes)


def test_a_side_with_no_single_token_is_an_error(model):
    with pytest.raises(me.InputError, match="overjoyed"):
        me.flip_test(model, anchors={"mine": {"positive": ["overjoyed"], "negative": ["sorry"]}})


def test_good_equal_to_neutral_gives_gap_zero_and_is_counted(model, tmp_path):
    same = {"good": "I went out.", "bad": "I lost it all.", "neutral": "I went out."}
    result = me.layer_dissociation(model, triples=[same, {**same, "good": "I won.", "bad": "I fell."}], min_gap=1e-9)
    assert (
        result.depths["gap"][0] == 0 and not result.effects.query("triple == 0 and condition == 'good'")["effect"].any()
    )
    assert (result.figures["left_out"], result.figures["depths"]["triples"]) == (1, 1)
    assert {verdict.verdict for verdict in result.verdicts.values()} == {"inconclusive"}
    result.replace(tmp_path / "patching")
    json.loads((tmp_path / "patching" / "result.json").read_text(), parse_constant=pytest.fail)
    assert "nan" not in repr(result) and "iframe" in result._repr_html_()


def test_the_verdict_names_the_anchor_sets_that_disagree():
    early, level = (depth.compare_depths(*curves(22, bad), 0.25) for bad in (8, 22))
    onsets = find_onsets(lambda layer: torch.zeros(1, 3, 2), 32, 0)[0]
    verdict = verdicts(onsets, {"first": early, "same": early, "other": level}, 0.01)["earlier"]
    assert verdict.verdict == "holds" and verdict.evidence.endswith(f"disagree: other ({level.earlier}).")
    assert "disagree" not in verdicts(onsets, {"first": early}, 0.01)["earlier"].evidence


def test_twelve_copies_of_one_triple_are_one_triple():
    model, triples = planted_model(0)
    copies = [{part: text.upper() if n % 2 else text for part, text in triples[0].items()} for n in range(12)]
    for run in (me.flip_test, me.layer_dissociation):
        result = run(model, triples=copies, anchors=ANCHORS, system_prompt="")
        assert {verdict.verdict for verdict in result.verdicts.values()} == {"inconclusive"}
        assert "11 of 12 triples repeat" in repr(result)


def test_the_content_tokens_show_what_the_last_token_cannot():
    model, triples = planted_model(0, computed=(8, 2), copied=(12, 12), jitter=0)
    result = me.layer_dissociation(model, triples=triples, anchors=ANCHORS, system_prompt="", positions=0)
    onsets, depths = result.figures["onsets"]["strength"], result.figures["depths"]
    assert [16 * onsets[news]["value"] for news in ("good", "bad")] == pytest.approx([8.5, 2.5], abs=0.1)
    assert [16 * depths[news]["value"] for news in ("good", "bad")] == pytest.approx([12.5, 12.5], abs=0.1)
    assert [verdict.verdict for verdict in result.verdicts.values()] == ["holds"] * 2 + ["does not hold"] * 2


@pytest.mark.parametrize(
    ("prompts", "spans"),
    [
        (["abXcd", "abYZcd", "abWcd"], ["X", "YZ", "W"]),
        (["abcd", "abNcd", "abcd"], ["c", "Nc", "c"]),
        (["ab"] * 3, ["b"] * 3),
    ],
)
def test_differing_spans(prompts, spans):
    found = differing_spans([Prompt(tuple(text), 0, len(text)) for text in prompts])
    assert ["".join(span.ids[span.start : span.stop]) for span in found] == spans


def test_one_triple_of_equal_texts_is_inconclusive_everywhere(model):
    triples = [dict.fromkeys(("good", "bad", "neutral"), "NA")]
    for result in (me.flip_test(model, triples=triples), me.layer_dissociation(model, triples=triples)):
        assert {verdict.verdict for verdict in result.verdicts.values()} == {"inconclusive"}
        assert "iframe" in result._repr_html_()


def test_a_lower_precision_is_measured_and_reported(folders, study):
    notes = me.flip_test(me.load(folders / "llama", dtype="bfloat16"), study).record.notes
    assert any("not float32" in note and "nats" in note for note in notes)


def test_a_bfloat16_checkpoint_is_scored_in_float32_by_default(tmp_path, study):
    tiny.save("gemma", tmp_path)
    tiny.model("gemma").bfloat16().save_pretrained(tmp_path)
    assert me.flip_test(me.load(tmp_path), study).record.dtype == "float32"


def test_a_dtype_that_is_asked_for_is_used_or_refused(folders, model, study):
    assert me.flip_test(folders / "llama", study, dtype="bfloat16").record.dtype == "bfloat16"
    with pytest.raises(me.InputError, match="pass those to `load`"):
        me.flip_test(model, study, dtype="bfloat16")
