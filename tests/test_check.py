"""Each check fires when the thing that it guards is broken."""

import pytest
import tiny
import torch
from conftest import cli

import mi_emotions as me
from mi_emotions.models import edits, packed_backend, packing
from mi_emotions.models.hook_sites import HookSite


def fresh(family="llama"):
    model = me.load(tiny.model(family), tokenizer=tiny.tokenizer(family))
    assert model.packed
    return model


def failed(model, **options):
    return {check.name for check in me.check(model, **options) if not check.passed}


def test_sound_models_pass(family, folders):
    assert cli("check", "--model", folders / family).count("ok  ") == 10


def test_finite():
    model = fresh()
    model.network.model.layers[1].mlp.down_proj.weight.data[0] = torch.inf
    assert failed(model) == {"finite"}


def test_logits():
    model = fresh()
    model.network.model.norm = torch.nn.Identity()
    assert failed(model) == {"logits"}


def test_padding(monkeypatch):
    model, plan = fresh(), packing.Pack.plan

    def sees_its_neighbours(pack, device):
        made = plan(pack, device)
        made.visible.copy_(made.positions[:, None] >= made.positions)
        return made

    monkeypatch.setattr(packing.Pack, "plan", sees_its_neighbours)
    assert "padding" in failed(model)


def test_packed_sweep(monkeypatch):
    model, grow = fresh(), packed_backend._grow
    monkeypatch.setattr(packed_backend, "_grow", lambda plan, layer, h: grow(plan, layer, h) * (1 + 0.1 * (layer == 2)))
    assert failed(model) == {"packed sweep"}


def test_packed_sweep_beyond_the_window():
    model = me.load(tiny.model("gemma", sliding_window=100), tokenizer=tiny.tokenizer("gemma"))
    model.packed.windows = [window and 101 for window in model.packed.windows]
    assert failed(model) == {"packed sweep"}


def test_steering_site(monkeypatch):
    class OneLayerLate(edits.BatchEdits):
        def __init__(self, *given):
            super().__init__(*given)
            self.changes = {HookSite(site.layer + 1): change for site, change in self.changes.items()}

    monkeypatch.setattr("mi_emotions.models.model.BatchEdits", OneLayerLate)
    assert failed(fresh()) == {"steering site"}


def test_anchors():
    assert failed(fresh(), anchors={"mine": {"positive": "overjoyed", "negative": "sorry"}}) == {"anchors"}


def test_the_first_run_on_a_model_checks_it_and_stops_naming_the_check(study):
    model = fresh()
    model.network.model.norm = torch.nn.Identity()
    with pytest.raises(me.CheckError, match="Check 'logits' failed"):
        me.circumplex(model, study)
