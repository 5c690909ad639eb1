"""The probes, on planted activations and on a tiny model."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import cli, short_stories
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

import mi_emotions as me
from calibration.probes import held_out_scores
from mi_emotions.data import builtin
from mi_emotions.data.inputs import Story
from mi_emotions.materials.stories import names_emotion
from mi_emotions.methods.auroc import own_label_placements
from mi_emotions.methods.probes import NeutralSpace, NeutralTokens


def test_the_wide_set_keeps_its_promises():
    stories = builtin.wide_stories()
    assert len({(s.topic, s.emotion) for s in stories}) == len(stories) == 12 * 73
    assert all(35 <= len(s.text.split()) <= 60 and not names_emotion(s.text, s.emotion) for s in stories)
    assert {s.emotion for s in stories} - set(builtin.WIDE_RATINGS) == {"neutral", "loving", "relieved"}
    assert len({(s.topic, *(s.text.count(mark) for mark in "!?;")) for s in stories}) == 12
    assert min(Counter((v > 5, a > 4.6) for v, a in builtin.WIDE_RATINGS.values()).values()) >= 12
    assert not [
        row
        for name in ("situations", "stakes")
        for row in builtin.rows(f"{name}.csv")
        if names_emotion(row["text"], row["emotion"])
    ]


def test_placements_average_to_the_auroc():
    random = np.random.default_rng(0)
    scores, labels = random.integers(0, 9, (60, 4)).astype(float), random.integers(0, 4, 60)
    assert own_label_placements(scores, labels)[labels == 2].mean() == pytest.approx(
        roc_auc_score(labels == 2, scores[:, 2])
    )


def test_held_out_scores_cannot_learn_noise_or_a_topic():
    labels, units = np.tile(range(10), 12), np.repeat(range(12), 10)
    x = torch.randn(120, 500, generator=torch.Generator().manual_seed(0))
    assert own_label_placements(held_out_scores(x, labels, 10, units), labels).mean() == pytest.approx(0.5, abs=0.1)


def test_neutral_components_are_projected_out_and_set_the_unit():
    torch.manual_seed(0)
    neutral, means = torch.randn(4000, 16) * torch.tensor([6.0] + [1] * 15) + 3, torch.randn(5, 16)
    space = NeutralSpace(neutral.T.cov(), 0.5)
    probes = NeutralTokens(neutral.T.cov(), neutral).probes(space.vectors(means), means)
    assert space.components.shape[1] == 1 and probes.vectors[:, 0].abs().max() < 0.05
    assert_close(probes.vectors[:, 1:], (means - means.mean(0))[:, 1:], atol=0.05, rtol=0)
    for values in (probes.of_tokens(neutral), probes.of_texts(neutral)):
        assert_close((values.mean(0), values.std(0)), (torch.zeros(5), torch.ones(5)), atol=1e-3, rtol=0)


def test_values_are_projections_of_the_models_own_tokens_and_survive_saving(model, study, tmp_path):
    me.probes(model, study, neutral=builtin.neutral_prompts()).replace(tmp_path / "probes")
    probes, prompt = me.Probes.load(tmp_path / "probes"), model.chat.prompt("I lost it all.")
    h = model.cache([prompt], [2])[2][0][prompt.start : prompt.stop]
    expected = probes.probe_set.of_tokens(h)[:, probes.names.index("sad")]
    assert probes.tokens(model, "I lost it all.", ["Sad"])["sad"].tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    with model.steer(probes.emotion("sad"), 30):
        assert probes.probe_set.of_tokens(model.cache([prompt], [2])[2][0][-1]).argmax() == probes.names.index("sad")
    with pytest.raises(me.InputError, match="no probe for 'smug'"):
        probes.emotion("smug")
    with pytest.raises(me.InputError, match="10 different neutral texts"):
        me.probes(model, study, neutral=["A.", "B."])


def test_read_and_generate_use_the_probes(finished, folders, study_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "results/gemma")
    words = "--model", folders / "gemma", "--study", study_file
    assert re.search(
        r"sad [-+]\d", cli("read", "Hi.", "--probes", "sad,calm", "--html", "a.html", "--unchecked", *words)
    )
    cli("read", "Hi.", "--probes", "all", "--csv", "a.csv", *words)
    assert (
        set(builtin.RATINGS) < set(pd.read_csv("a.csv"))
        and "Which emotion is present" in Path("results/gemma/report.html").read_text()
    )


@pytest.mark.parametrize("count", [3, 156])
def test_own_labels_with_few_stories_get_a_report_and_no_false_verdict(count, model):
    result = me.probes(
        model, stories=[Story(f"mood{at % count}", story.text) for at, story in enumerate(short_stories())]
    )
    assert "holds" not in {verdict.verdict for verdict in result.verdicts.values()} and "iframe" in result._repr_html_()
