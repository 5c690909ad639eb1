"""Ways and places of steering against plain hooks on transformers, and directions as files."""

import gguf
import pytest
import tiny
import torch
from conftest import cli, direction, wrapped
from test_conversations import TEXTS, chat
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.models.generation import Request, generate_tokens
from mi_emotions.models.hooked_backend import HookedBackend

CLOSE = {"atol": 1e-3, "rtol": 1e-3}
CHAT = chat(TEXTS[:3], "Be brief.")


@torch.no_grad()
def by_hand(family, ids, layers, change, positions):
    network = tiny.model(family)

    def hook(_, args):
        h = args[0].clone()
        h[0, positions] = change(h[0, positions])
        return h, *args[1:]

    for layer in layers:
        network.model.layers[layer].register_forward_pre_hook(hook)
    return network(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("family", ["gemma", "llama"])
@pytest.mark.parametrize("where", ["reply", "all", "user", "system", "assistant", (3, 9)])
def test_each_place_is_steered_and_no_other(family, where):
    model = wrapped(family)
    push, (prompt,) = direction(model), model.prompts(CHAT)
    with model.steer(push, 2, where=where, layers=[1, 2]):
        logits, (reply, _) = (
            model.score([CHAT], lambda x: x)[0],
            model.replies([Request(prompt), Request(prompt, 1)], 3, 0),
        )
        cached, patched = model.cache([CHAT], [1])[1][0], model.patch([CHAT], [CHAT], lambda x: x).clean[0]
        edits = model.edits
    ids, last = [*prompt.ids, *reply], len(prompt.ids) - 1
    own = [at for span in prompt.turns if span.role == where for at in range(span.start, span.stop)]
    positions = {
        "reply": range(last, len(ids)),
        "all": range(len(ids)),
        "assistant": [*own, *range(last, len(ids))],
        (3, 9): range(3, 9),
    }.get(where, own)
    expected = by_hand(family, ids, [1, 2], lambda h: h + 2 * push.step, list(positions))
    assert_close((logits, patched), (expected[last], expected[last]), **CLOSE)
    assert reply == expected[last:-1].argmax(-1).tolist()
    moved = (cached - model.cache([CHAT], [1])[1][0]).norm(dim=-1) > 0.1
    assert moved.nonzero()[:, 0].tolist() == [at for at in positions if at <= last]
    mixed = [Request(prompt, 0, edits), Request(prompt), Request(model.prompts(chat(TEXTS[:1], "Go."))[0], 0, edits)]
    assert generate_tokens(model.packed, mixed, 4, 0, ()) == generate_tokens(HookedBackend(model.lens), mixed, 4, 0, ())


def test_each_way_does_what_it_says(model):
    push, before = direction(model), model.cache(TEXTS[2], [2])[2][0]

    def after(strength, **how):
        with model.steer(push, strength, where="all", **how):
            return model.cache(TEXTS[2], [2])[2][0]

    level, added = model.reference_activations[2].mean(0) @ push.vector + 0.1 * push.scale, before + 3 * push.step
    assert_close(after(3, way="rotate"), added * (before.norm(dim=-1) / added.norm(dim=-1))[:, None], **CLOSE)
    assert_close(after(0.1, way="set") @ push.vector, level.expand(len(before)), **CLOSE)
    assert_close(after(0.1, way="cap") @ push.vector, (before @ push.vector).clamp(max=level), **CLOSE)
    assert_close(
        (after(0.05, unit="norm") - before).norm(dim=-1).mean(),
        0.05 * model.reference_activations[2].norm(dim=-1).mean(),
        **CLOSE,
    )


@pytest.mark.parametrize(
    "how", [{"way": "push"}, {"where": "end"}, {"where": (1,)}, {"unit": "%"}, {"layers": [9]}, {"where": "system"}]
)
def test_a_wrong_way_or_place_is_refused(model, how):
    with pytest.raises(me.InputError), model.steer(direction(model), 1, **how):
        model.generate("Hi.", 1)


def test_directions_add_subtract_save_and_load(model, tmp_path):
    a, b = direction(model), direction(model, seed=1)
    (2 * a - b + a).save(tmp_path / "mine.safetensors")
    loaded = me.Direction.load(tmp_path / "mine.safetensors")
    assert_close(loaded.step, 3 * a.step - b.step)
    assert (loaded.layer, loaded.model) == (2, model.id)
    with pytest.raises(me.InputError, match="layers 2 and 1"):
        a + direction(model, 1)


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_an_export_never_replaces_a_model(name, model, tmp_path):
    (tiny.save("llama", tmp_path) / "model.gguf").write_bytes(b"GGUF llama")
    with pytest.raises(me.InputError, match="another"):
        me.export(model, direction(model), tmp_path / name)


def test_export_writes_what_generate_would_use(finished, folders, study_file, tmp_path):
    axes = me.Circumplex.load(finished / "circumplex").axes_at(3)
    for name in ("a.gguf", "a.safetensors", "a.gguf"):
        cli(
            "export",
            tmp_path / name,
            "--unchecked",
            "--valence",
            -2,
            "--emotion",
            "calm",
            "--model",
            folders / "gemma",
            "--axes",
            finished / "circumplex",
            "--layer",
            3,
            "--out",
            tmp_path,
        )
    expected, reader = axes.emotion("calm").step - 2 * axes.valence.step, gguf.GGUFReader(tmp_path / "a.gguf")
    assert [tensor.name for tensor in reader.tensors] == ["direction.2"] and reader.fields[
        "general.architecture"
    ].contents() == "controlvector"
    assert_close(
        (torch.tensor(reader.tensors[0].data), me.Direction.load(tmp_path / "a.safetensors").step), (expected, expected)
    )


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"where": (9, 3)}, "holds no position"),
        ({"where": (3, 3)}, "holds no position"),
        ({"where": (500, 600)}, "the last position here is"),
        ({"layers": []}, "nothing would be steered"),
    ],
)
@pytest.mark.parametrize("call", ["generate", "cache"])
def test_steering_that_would_touch_no_token_is_refused(how, message, call, model):
    with pytest.raises(me.InputError, match=message), model.steer(direction(model), 1, **how):
        getattr(model, call)("Hi.")
