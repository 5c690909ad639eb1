"""The parts that several experiments share: hook sites, the reader interface, the AUROC and the word baseline."""

from collections import Counter

import numpy as np
import pytest
import scipy
import torch
from conftest import direction, wrapped
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.experiments.flip import FLIP
from mi_emotions.framework.job import start_job
from mi_emotions.methods.auroc import auroc_from_ranks, placements
from mi_emotions.methods.word_counts import WordCounts
from mi_emotions.models import patching
from mi_emotions.models.backend import Metric
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.hooked_backend import HookedBackend

TEXT = "The scan came back clear."


def test_what_attention_and_the_mlp_write_adds_up_to_the_next_layer(model):
    sites = [HookSite(1), HookSite(1, "attn_out"), HookSite(1, "mlp_out"), HookSite(2)]
    ((_, trace),) = HookedBackend(model.lens).trace(model.prompts([TEXT]), sites, False, {})
    before, attention, mlp, after = trace.residuals
    assert_close(before + attention + mlp, after)
    assert attention.abs().max() > 0.1


@pytest.mark.parametrize("kind", ["attn_out", "mlp_out"])
def test_patching_a_component_gives_what_a_transformer_lens_hook_gives(model, kind):
    clean, corrupted = (prompt.ids for prompt in model.prompts(["I won the prize.", "I saw the fair today."]))
    site = HookSite(1, kind)
    metric = Metric(lambda logits: logits[:, 20] - logits[:, 30])
    swept = patching.sweep(HookedBackend(model.lens), [(clean, corrupted)], [site], metric, "last")

    _, cache = model.lens.run_with_cache(torch.tensor([clean]))

    def patch(activation, hook):
        activation = activation.clone()
        activation[:, -1] = cache[site.hook_name][:, -1]
        return activation

    patched = model.lens.run_with_hooks(torch.tensor([corrupted]), fwd_hooks=[(site.hook_name, patch)])
    expected = metric(patched[0, -1]) - metric(model.lens(torch.tensor([corrupted]))[0, -1])
    assert_close(swept.effects[0, 0], expected.detach(), atol=1e-4, rtol=1e-4, check_dtype=False)


def test_the_packed_backend_never_takes_another_site_for_the_residual_stream(model):
    with pytest.raises(ValueError, match="hook_mlp_out"):
        list(model.packed.trace(model.prompts([TEXT]), [HookSite(1, "mlp_out")], False, {}))


@pytest.mark.parametrize("kind", ["axes", "probes", "sae"])
def test_every_reader_colours_refuses_and_carries_alike(kind, bench):
    reader = {"axes": bench.plane.all_axes["tokens"], "probes": bench.probes, "sae": bench.sae}[kind]
    model = bench.model()
    name = reader.names[1]
    tokens = me.colour(model, reader, TEXT, [name], unchecked=True).tokens

    (prompt,) = model.prompts([TEXT])
    residuals = model.cache([prompt], [reader.read_layer])[reader.read_layer][0][prompt.start : prompt.stop]
    expected = reader.read_tokens(residuals)[:, 1]
    assert tokens[reader.shown(name)].tolist() == pytest.approx(expected.tolist(), abs=1e-3)

    other = wrapped("llama")
    with pytest.raises(me.InputError, match="was made"):
        me.colour(other, reader, TEXT, [name], unchecked=True)
    assert len(me.colour(other, reader.on(other), TEXT, [name], unchecked=True).tokens)


@given(st.integers(0, 999), st.integers(2, 4))
def test_both_ways_to_the_auroc_give_that_of_scikit_learn_with_ties(seed, n_labels):
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.arange(30) % n_labels)
    scores = generator.integers(0, 5, (30, 3)).astype(float)
    expected = [[roc_auc_score(labels == label, column) for column in scores.T] for label in range(n_labels)]
    from_placements = [placements(scores, labels == label).mean(0) for label in range(n_labels)]
    from_ranks = auroc_from_ranks(scipy.stats.rankdata(scores, axis=0), labels, n_labels)
    np.testing.assert_allclose([from_placements, from_ranks], [expected, expected])


def test_token_shares_are_each_tokens_share_of_its_text():
    texts = [[3, 3, 5, 9], [9], [5, 5, 3]]
    expected = [[Counter(text)[token] / len(text) for token in (3, 5, 9)] for text in texts]
    assert_close(WordCounts.token_shares(texts).of(texts), torch.tensor(expected))


def test_a_function_that_takes_no_study_refuses_a_setting_that_it_would_ignore(model):
    with pytest.raises(me.InputError, match="no setting 'system_prompt'"):
        me.effect(model, direction(model), ["Hi."], len, system_prompt="Be brief.")
    with pytest.raises(me.InputError, match="no setting 'rating_scale'"):
        me.geometry(torch.eye(3), ["sad", "happy", "calm"], rating_scale="1,7")


def test_the_same_work_under_another_label_is_done_again(model, tmp_path):
    with start_job(FLIP, model, None, tmp_path) as job:
        first, second, again = (
            me.gather(job.map(label, [1], lambda batch: {"draw": torch.rand(4)}), "draw") for label in "aba"
        )
    assert first.equal(again)
    assert not first.equal(second)
