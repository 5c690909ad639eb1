"""The page's server, without a browser."""

import base64
import json
import subprocess

import pytest
import torch
from conftest import cli, direction
from test_conversations import chat

import mi_emotions as me
from mi_emotions.explore.actions import Actions
from mi_emotions.explore.server import application, listen
from mi_emotions.models.generation import Request, stream_tokens
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.kv_cache import KVCache
from mi_emotions.tasks.chatting import ChatSession
from mi_emotions.tasks.workbench import Workbench

TALK = chat(["The boiler broke again.", "That sounds cold.", "It is, and nobody comes."])


@pytest.fixture
def ask(session, bench):
    client = application(
        Actions(session, ["--model", str(bench.study.model), "--out", str(bench.study.out), "--unchecked"]), "key"
    ).test_client()

    def events(action, **view):
        return map(json.loads, client.post(f"/key/{action}", json={"messages": TALK, "max_tokens": 12} | view).response)

    events.client = client
    return events


def texts(events):
    return ["".join(filter(None, row)) for row in zip(*(e["pieces"] for e in events if "pieces" in e), strict=True)]


def test_a_recalled_prefix_and_watching_change_no_token(each_model):
    model, kv_cache, watched = each_model, KVCache(), {HookSite(1): None, HookSite(2): None}
    for turns in (TALK[:1], TALK, chat(["Something else."])):
        prompt = model.chat.transcript(turns)
        requests = [Request(prompt, 1), Request(prompt, 1, model.steering_edits(direction(model), 3))]
        made = torch.stack([*stream_tokens(model.backend, requests, 6, 0.7, watched, kv_cache)], 1)
        assert made.equal(torch.stack([*stream_tokens(model.backend, requests, 6, 0.7)], 1))
        seen = model.cache([prompt.followed_by(made[0, :-1].tolist())], [2])[2][0][-1]
        torch.testing.assert_close(watched[HookSite(2)][0], seen, atol=1e-3, rtol=1e-3)
        assert kv_cache.ids == prompt.ids[:-1]


def test_two_tabs_at_once_each_get_what_generate_gives(ask, bench):
    model, axes = bench.model(), bench.axes
    tabs = [ask("reply", tab=str(x), steer={"valence": x}, compare=True) for x in (-300, 300)]
    for strength, events in zip((-300, 300), zip(*zip(*tabs, strict=True), strict=True), strict=True):
        with model.steer(axes.valence, strength):
            steered = "".join(model.stream(TALK, 12, 0.7))
        assert texts(events) == ["".join(model.stream(TALK, 12, 0.7)), steered] and len(set(texts(events))) == 2


def test_a_stored_concept_is_offered_and_steers(ask, bench):
    model, polite = bench.model(), bench.concept("polite")
    assert "unseen groups" in next(ask("about"))["concepts"]["polite"]
    with model.steer(polite, 100):
        steered = "".join(model.stream(TALK, 12, 0.7))
    assert texts(ask("reply", steer={"concept": "polite", "strength": 100})) == [steered]
    assert "no concept" in next(ask("reply", steer={"concept": str(bench.runner.folder / "concept")}))["error"]


def test_the_numbers_are_those_of_read_and_colour(ask, bench):
    (*_, found), probes = ask("read", coloured_feature=3), bench.probes
    table = me.read(bench.model(), bench.axes, [TALK], probes=probes, unchecked=True)
    assert [turn["reading"]["emotion"] for turn in found["turns"]] == list(table["emotion"])
    assert [turn["reading"]["probes"][0] for turn in found["turns"]] == pytest.approx(list(table[probes.names[0]]))
    values = torch.tensor([row for turn in found["turns"] for row in turn["values"]], dtype=torch.float64)
    tables = (
        me.colour(bench.model(), bench.plane.all_axes["tokens"], [TALK]).tokens,
        probes.tokens(bench.model(), [TALK]),
        bench.concept("polite").tokens(bench.model(), [TALK]),
    )
    expected = torch.cat([torch.tensor(one.iloc[:, 4:].to_numpy()) for one in tables], 1)
    torch.testing.assert_close(values[:, :-1], expected, atol=0.011, rtol=0)
    assert found["names"][-1] == "feature 3"


def test_the_layer_and_range_that_steering_measured_are_used(bench, finished):
    dose = me.Steering.load(finished / "steering").numbers.dose["valence"]
    own = Workbench(bench.study, unchecked=True)
    session = ChatSession(own)
    assert own.axis("valence").layer == dose.layer
    assert session.fluent_range(own.plane.axes_at(dose.layer).valence) == dose.usable
    assert session.fluent_range(own.plane.axes_at((dose.layer + 1) % 4).valence) is None


def test_a_click_on_the_plane_steers_to_that_point(ask, bench):
    axes, (found,) = bench.axes, ask("toward", point=[2, 7])
    reached = axes.centre + found["strengths"][0] * axes.valence.step + found["strengths"][1] * axes.arousal.step
    assert axes.scores(reached).tolist() == pytest.approx([2, 7], abs=0.01)


def test_the_saved_command_and_python_repeat_the_reply(ask, study_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    view = {"messages": chat(["It's `$(touch x)` \\n 😀"]), "steer": {"arousal": 9, "feature": 3}, "seed": 4}
    (reply,), (repeat,), (saved,) = (
        texts(ask("reply", **view)),
        ask("repeat", **view),
        ask("direction", name="a.safetensors", **view),
    )
    (tmp_path / "direction.safetensors").write_bytes(base64.b64decode(saved["data"]))
    exec(repeat["python"], {})
    assert capsys.readouterr().out.startswith(reply) and len(reply) > 20
    shell = f"mi-emotions() {{ printf '%s\\n' \"$@\"; }}\n{repeat['command']}"
    words = subprocess.run(["bash", "-c", shell], capture_output=True, text=True, check=True).stdout.splitlines()
    assert reply.replace("\r\n", "\n") in cli(*words, "--study", study_file) and not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps({"messages": TALK}, indent=2)),
        ("a.json", json.dumps(TALK)),
        ("a.JSONL", json.dumps({"messages": TALK}) + "\n"),
        ("a.csv", "Role\tContent\n" + "".join(f"{one['role']}\t{one['content']}\n" for one in TALK)),
    ],
)
def test_a_transcript_opens(ask, name, text):
    assert next(ask("open", name=name, data=base64.b64encode(text.encode()).decode())) == {
        "chats": [{"id": "0", "messages": TALK}],
        "count": 1,
    }


@pytest.mark.parametrize(
    ("action", "view", "message"),
    [
        ("reply", {"messages": chat(["word " * 9000])}, "the limit is"),
        ("reply", {"messages": [{"role": "robot", "content": "Hi."}]}, "turn 0"),
        ("reply", {"max_tokens": 0}, "max tokens"),
        ("reply", {"steer": {"feature": 10**6}}, "no feature"),
        ("read", {"data": "x" * 9_000_000}, "8 MB"),
        ("open", {"name": "a.csv", "data": base64.b64encode(b"text\nHello.").decode()}, "no conversation"),
        ("direction", {}, "Nothing is being steered"),
    ],
)
def test_bad_input_gets_a_message(ask, action, view, message):
    assert message in [*ask(action, **view)][-1]["error"]


def test_it_answers_only_its_own_page_on_loopback(ask, session):
    get, post = ask.client.get, ask.client.post
    assert "default-src 'self'" in get("/key/").headers["Content-Security-Policy"]
    assert {get(url).status_code for url in ("/", "/other/", "/key/server.py", "/key/../pyproject.toml")} == {404}
    assert get("/key/", headers={"Host": "rebound.example"}).status_code == 400
    assert post("/key/about", json={}, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert post("/key/about", data="{}").status_code == 403 and post("/key/_steering_mix", json={}).status_code == 404
    server, address = listen(Actions(session), 0)
    with server:
        assert server.socket.getsockname()[0] == "127.0.0.1" and len(address.split("/")[3]) >= 16


def test_what_is_missing_is_named_and_computed_only_when_asked(folders, study_file, tmp_path, no_figures):
    study = me.Study.from_file(study_file, model=str(folders / "gemma"), out=tmp_path)
    client = application(Actions(ChatSession(Workbench(study, unchecked=True))), "key").test_client()

    def ask(action, **view):
        return [*map(json.loads, client.post(f"/key/{action}", json={"messages": TALK} | view).response)]

    assert ask("about")[0]["missing"] == ["axes", "probes", "features"] and texts(ask("reply", max_tokens=3))[0]
    assert "compute them first" in ask("reply", steer={"valence": 1})[0]["error"]
    assert all(event["total"] for event in ask("compute", name="axes")) and ask("ranges")[0]["valence"] is None
    assert ask("compute", name="valence") and ask("about")[0]["missing"] == ["probes", "features"]
    low, high = ask("ranges")[0]["valence"]
    again = ChatSession(Workbench(study, unchecked=True))
    assert low <= 0 <= high and again.fluent_range(again.bench.axes.valence) == [low, high]
