"""SAE training, loading and feature statistics."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from conftest import cli, wrapped
from hub import Hub
from sae_lens import JumpReLUSAE, JumpReLUSAEConfig, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.saes.sae import SAEMetadata, TrainStepInput
from safetensors.torch import load_file, save_file
from sklearn.metrics import roc_auc_score
from test_geometry import DATASET
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.methods.splits import split_stories
from mi_emotions.models.model_id import ModelId
from mi_emotions.sae import training
from mi_emotions.sae.dictionary import Dictionary
from mi_emotions.sae.selectivity import Selector, against_shuffles
from mi_emotions.sae.tokens import Moments, Tokens, text_prompt
from mi_emotions.sae.topk import TopK
from mi_emotions.store import is_whole, save_tensors

SHIPPED = Path(__file__).parent.parent / "saes" / "smollm2-360m"
RECIPE = training.Recipe(d_sae=64, k=3, rate=1e-2, epochs=25, patience=25, batch=256, rescale_outliers=True, seed=0)
TRUTH = normalize(torch.randn(40, 32, generator=torch.Generator().manual_seed(0)), dim=-1)


def sparse_data(count, seed):
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.rand(count, 40, generator=generator).topk(3).indices
    return (TRUTH[chosen] * (1 + torch.rand(count, 3, 1, generator=generator))).sum(1) + 5


def fit(folder, recipe=RECIPE, change=lambda h: h, count=2000):
    folder.mkdir(exist_ok=True)
    shards = [folder / f"{seed}.safetensors" for seed in range(4)]
    for seed, shard in enumerate(shards):
        save_tensors(shard, {"h": change(sparse_data(count, seed))})
    corpus = Tokens(shards[:3])
    trained = training.train(
        corpus, Tokens(shards[3:]), Moments.of(corpus), recipe, folder / "checkpoint", torch.device("cpu")
    )
    return trained, Dictionary.from_weights(trained.weights, recipe.k, ModelId("synthetic", None, "0", 32, 4), 2)


def test_loss_and_gradients_equal_saelens():
    torch.manual_seed(0)
    ours, x = TopK(torch.randn(48, 16), 5), torch.randn(30, 16)
    ours.encoder_bias.normal_(-1, 0.3)  # so that some of the top k are negative
    ours.decoder_bias.normal_()
    theirs = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=16, d_sae=48, k=5, rescale_acts_by_decoder_norm=False))
    theirs.load_state_dict(
        {"W_enc": ours.encoder.T, "W_dec": ours.decoder, "b_enc": ours.encoder_bias, "b_dec": ours.decoder_bias}
    )
    expected = theirs.training_forward_pass(TrainStepInput(x, {}, None, 0, False))
    expected.loss.backward()
    loss, activity = ours.backward(x)
    assert_close((loss, activity), (expected.loss.detach(), expected.feature_acts.detach().sum(0)))
    found = ours.encoder.grad.T, ours.decoder.grad, ours.encoder_bias.grad, ours.decoder_bias.grad
    assert_close(found, (theirs.W_enc.grad, theirs.W_dec.grad, theirs.b_enc.grad, theirs.b_dec.grad))


def test_training_finds_known_directions_and_the_saved_weights_work_on_raw_activations(tmp_path):
    trained, dictionary = fit(tmp_path)
    decoder, raw = trained.weights["W_dec"], sparse_data(2000, 3)
    assert_close(decoder.norm(dim=-1), torch.ones(64))
    assert ((TRUTH @ decoder.T).amax(1) > 0.95).float().mean() >= 0.9
    unexplained = (dictionary.reconstruct(raw) - raw).square().mean() / raw.var(0).mean()
    assert float(unexplained) == pytest.approx(float(trained.history.validation_loss.min()), rel=0.05)


def test_a_huge_dimension_is_not_the_whole_loss(tmp_path):
    huge = torch.ones(32).index_fill(0, torch.tensor([4]), 1000)
    trained, dictionary = fit(tmp_path, change=lambda h: h * huge)
    raw = sparse_data(500, 9) * huge
    assert trained.rescaled == 1
    assert ((dictionary.reconstruct(raw) - raw).square().mean(0) / raw.var(0)).max() < 0.35


def test_dead_latents_are_revived():
    sae, x = TopK(TRUTH, 3), sparse_data(200, 0) - 5
    sae.encoder_bias[:4] = -100
    assert not sae.backward(x)[1][:4].any()
    sae.revive(torch.arange(4), x)
    assert sae.backward(x)[1][:4].all()


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint_and_training_resumes_exactly(tmp_path, monkeypatch):
    recipe, real, steps = replace(RECIPE, epochs=5), TopK.step, []

    def diverge(self, x, optimizer):
        steps.append(1)
        return real(self, x * (torch.nan if len(steps) > 60 else 1), optimizer)

    with monkeypatch.context() as patch, pytest.raises(me.CheckError, match="epoch 3. The checkpoint of epoch 2"):
        patch.setattr(TopK, "step", diverge)
        fit(tmp_path / "broken", recipe)
    assert is_whole(tmp_path / "broken" / "checkpoint")
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "broken" / "checkpoint").values())
    assert_close(
        fit(tmp_path / "broken", recipe)[0].weights, fit(tmp_path / "whole", recipe)[0].weights, atol=0, rtol=0
    )


def test_training_stops_when_validation_stalls_and_keeps_the_best(tmp_path):
    trained, _ = fit(tmp_path, replace(RECIPE, epochs=300, patience=2), count=60)
    assert len(trained.history) == int(trained.history.validation_loss.argmin()) + 3 < 300


def test_too_few_tokens(tmp_path):
    with pytest.raises(me.InputError, match="Too few tokens: 30"):
        fit(tmp_path, count=10)


def test_confirmed_features_fall_to_chance_with_shuffled_labels():
    means = np.random.default_rng(0).exponential(size=(len(DATASET.labels), 300))
    means[np.arange(len(means)), DATASET.labels] += 3
    selector = Selector(means, DATASET, top=1)
    selection, counts = selector.select(DATASET.labels), against_shuffles(selector, means)["confirmed"]
    assert selection.latents[:, 0].tolist() == list(range(12))
    test = DATASET.rows("test")
    assert selection.test_auroc[5, 0] == pytest.approx(roc_auc_score(DATASET.labels[test] == 5, means[test, 5]))
    assert counts.count == 12 and counts.shuffled.value < 0.5 and counts.p < 0.01


def graded(model, study, kept):
    """The quality of an SAE that is exact on the first `kept` dimensions, and gives 0 for the others."""
    both = torch.cat([torch.eye(32), -torch.eye(32)])
    weights = {
        "W_enc": (both * (torch.arange(32) < kept)).T,
        "W_dec": both,
        "b_enc": torch.zeros(64),
        "b_dec": torch.zeros(32),
    }
    return me.features(model, study, sae=Dictionary.from_weights(weights, 32, model.id, 2).sae).figures["quality"]


def test_an_exact_sae_recovers_everything(model, study):
    card = graded(model, study, 32)
    assert card["l0"] == 32 and card["sae"]["mse"] == pytest.approx(0, abs=1e-9)
    for measure in ("loss_recovered", "explained_variance", "explained_variance_standardised"):
        assert [card[method][measure]["value"] for method in ("sae", "pca")] == pytest.approx([1, 1], abs=1e-3)


def test_quality_figures_equal_a_plain_computation_on_transformers(model, study):
    card, network, parts = graded(model, study, 20), tiny.model("llama"), split_stories(study.stories).parts
    train, test = (
        [text_prompt(model, s.text) for s, at in zip(study.stories, parts, strict=True) if at == part]
        for part in ("train", "test")
    )

    @torch.no_grad()
    def run(prompts, change=lambda h: h):
        tokens, loss = [], 0
        for prompt in prompts:

            def splice(_, args, start=prompt.start):
                tokens.append(args[0][0, start:])
                return torch.cat([args[0][0, :start], change(tokens[-1])])[None], *args[1:]

            with network.model.layers[2].register_forward_pre_hook(splice):
                ids = torch.tensor(prompt.ids)
                loss += cross_entropy(
                    network(ids[None]).logits[0, prompt.start - 1 : -1], ids[prompt.start :], reduction="sum"
                )
        return torch.cat(tokens), float(loss)

    seen, (h, untouched) = run(train)[0], run(test)
    spliced, ablated = run(test, lambda x: x * (torch.arange(32) < 20))[1], run(test, seen.mean(0).expand_as)[1]
    missed, total = h.square().sum(0) * (torch.arange(32) >= 20), (h - seen.mean(0)).square().sum(0)
    expected = {
        "loss_recovered": (ablated - spliced) / (ablated - untouched),
        "explained_variance": float(1 - missed.sum() / total.sum()),
        "explained_variance_standardised": float(1 - (missed / seen.var(0)).sum() / (total / seen.var(0)).sum()),
    }
    assert {name: card["sae"][name]["value"] for name in expected} == pytest.approx(expected, abs=2e-3)
    assert (card["test_tokens"], card["l0"], card["dead"]) == (len(h), 20, 24 / 64)
    assert card["sae"]["mse"] == pytest.approx(float(missed.sum() / h.numel()), rel=1e-4)


def jump_relu(name, width=32, hook="blocks.1.hook_resid_post"):
    """As Gemma Scope 2 publishes them: at the previous layer's output, with no decoder bias taken off the input."""
    torch.manual_seed(0)
    metadata = SAEMetadata(model_name=name, hook_name=hook)
    sae = JumpReLUSAE(JumpReLUSAEConfig(d_in=width, d_sae=96, apply_b_dec_to_input=False, metadata=metadata))
    sae.threshold.data.fill_(0.5)
    return sae


def test_features_takes_another_saelens_sae_at_the_previous_layers_output(folders, study, tmp_path):
    sae, model = jump_relu("someone/gemma"), me.load(folders / "gemma")
    sae.save_model(tmp_path)
    result = me.features(model, study, sae=tmp_path)
    assert (result.figures["layer"], result.figures["width"]) == (2, 96) and "quality" in result.verdicts
    row, peaks = result.latents.iloc[0], []
    for story in study.stories:
        if story.emotion == row["emotion"]:
            prompt = model.chat.prompt(story.text)
            peaks.append(
                sae.encode(model.cache([prompt], [2])[2][0][prompt.start : prompt.stop])[:, row["feature"]].max().item()
            )
    assert row["peak"] == pytest.approx(max(peaks), rel=1e-4)


@pytest.mark.parametrize("options", [{"name": "google/other"}, {"name": "gemma", "width": 48}])
def test_an_sae_for_another_model_or_width_is_refused_naming_both(folders, options):
    model = me.load(folders / "gemma")
    with pytest.raises(
        me.InputError, match=rf"{options['name']} \(width {options.get('width', 32)},.*gemma \(width 32"
    ):
        me.load_sae(jump_relu(**options), model.id)


def test_our_sae_is_refused_on_other_weights_and_a_site_off_the_stream_is_refused(finished, folders):
    with pytest.raises(me.InputError, match="made for .*gemma.*cannot be used on Llama"):
        me.load_sae(finished / "sae", wrapped("llama").id)
    with pytest.raises(me.InputError, match="hook_mlp_out"):
        me.load_sae(jump_relu("gemma", hook="blocks.1.hook_mlp_out"), me.load(folders / "gemma").id)


ALONE = """
import sys
from safetensors.torch import load_file
from sae_lens import SAE
from torch.testing import assert_close
folder, site, file = sys.argv[1:]
expected = load_file(file)
for sae in SAE.load_from_disk(f"{folder}/{site}"), SAE.from_pretrained("someone/sae", site):
    assert_close(sae.encode(expected["h"]), expected["latents"])
    assert_close(sae(expected["h"]), expected["reconstruction"])
assert "mi_emotions" not in sys.modules
"""


def test_saelens_alone_loads_the_shipped_sae_from_disk_and_from_a_hub(tmp_path):
    site = "blocks.13.hook_resid_pre"
    owner = ModelId(**json.loads((SHIPPED / site / "cfg.json").read_text())["metadata"]["mi_emotions"]["model"])
    ours = me.load_sae(SHIPPED, owner)
    h = ours.sae.b_dec.detach() + 5 * torch.randn(6, 960)
    save_file({"h": h, "latents": ours.encode(h), "reconstruction": ours.reconstruct(h)}, tmp_path / "expected")
    with Hub() as hub:
        env = hub.env(tmp_path / "home")
        publish = [sys.executable, "-m", "mi_emotions", "publish", "--repo", "someone/sae", "--out", tmp_path]
        subprocess.run(publish, env=env, check=True, cwd=SHIPPED.parent.parent)
        assert hub.private == {"someone/sae": True}
        assert set(hub.repos["someone/sae"]) == {"README.md", f"{site}/cfg.json", f"{site}/sae_weights.safetensors"}
        subprocess.run([sys.executable, "-c", ALONE, SHIPPED, site, tmp_path / "expected"], env=env, check=True)
        hub.private["someone/sae"] = False
        refused = subprocess.run(publish, env=env, cwd=SHIPPED.parent.parent, capture_output=True, text=True)
        assert refused.returncode == 2 and "is public" in refused.stderr


def test_extra_text_and_stories_are_trained_on_but_held_out_stories_never_are(model, study, tmp_path):
    alone = me.train_sae(model, study, epochs=1).figures["train_tokens"]
    (tmp_path / "same.txt").write_text("\n".join(story.text for story in study.stories))
    assert (
        me.train_sae(model, study, epochs=1, extra_text=str(tmp_path / "same.txt")).figures["train_tokens"] == 2 * alone
    )
    assert me.train_sae(model, study, epochs=1, extra_stories=20).figures["train_tokens"] > alone + 100


def test_publishing_nothing_is_an_error(tmp_path):
    assert "holds no SAE" in cli("publish", "--repo", "a/b", "--sae", tmp_path, status=2)
