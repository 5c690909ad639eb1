"""Conversations: their tokens, their turns' readings, and their files."""

import json
import shutil
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from architectures import ARCHITECTURES
from conftest import cli, short_stories, wrapped
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.data.messages import conversation_of
from mi_emotions.data.texts import Texts
from mi_emotions.models.chat import Prompt, TurnSpan
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.hooked_backend import HookedBackend
from mi_emotions.models.kv_cache import KVCache
from mi_emotions.models.prompt_trees import Fork, PromptTree
from mi_emotions.models.template import Template
from mi_emotions.models.turn_prompts import Asking, turn_prompts

TEXTS = [
    "The boiler broke again.",
    "Oh no. Is there any hot water?",
    "None, and it is snowing.",
    "user",
    "Thanks, it works!",
]


AGENT_STEP = [
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "a", "content": "Nothing."},
]


def chat(texts=TEXTS, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def test_a_control_token_in_a_message_stays_text(model):
    end = model.chat.tokenizer.eos_token_id
    assert model.prompts(chat(["a <|eot_id|>", "<|eot_id|>", "c"]))[0].ids.count(end) == model.prompts(
        chat(["a", "b", "c"])
    )[0].ids.count(end)


def test_a_conversation_goes_wherever_a_text_does(model):
    one, metric = chat(TEXTS[:1]), me.valence_score(model.chat, ["glad"], ["sorry"])
    assert_close(model.cache([one, chat()], [2])[2][0], model.cache(TEXTS[0], [2])[2][0])
    assert_close(model.patch([one], [chat(["Hi."])], metric).effects, model.patch(TEXTS[0], "Hi.", metric).effects)
    reply = model.generate(one, 6)[0]
    assert "".join(model.stream(one, 6)) == reply and model.generate(chat([TEXTS[0], "Oh"]), 6)[0] != reply


def tree_of(model, messages):
    conversation = conversation_of(messages)
    parts = [part for part in conversation.parts() if part.is_readable]
    return turn_prompts(model.chat, conversation, parts, [Asking("Well?", "It is")])


def assert_walks_plainly(model, trees, kv_cache=None):
    found = dict(model.walk(trees, [1, 3], kv_cache))
    expected = dict(HookedBackend(model.lens).walk(trees, [HookSite(1), HookSite(3)]))
    assert len(found) == sum(len(tree.forks) for tree in trees)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["Gemma 2", "Gemma 3", "Llama", "Mistral", "Qwen3", "GPT-2"])
@pytest.mark.parametrize("pack_rows", [1024, 60])
def test_walking_the_turns_equals_running_each_alone(name, pack_rows):
    model = me.load(ARCHITECTURES[name].model(), tokenizer=ARCHITECTURES[name].tokenizer())
    model.packed.pack_rows = pack_rows
    talk = chat(TEXTS + TEXTS[::-1], "Be brief.")
    whole_texts = [PromptTree.of_parts(prompt) for prompt in model.prompts(["Hi.", talk])]
    assert_walks_plainly(model, [tree_of(model, talk), tree_of(model, talk[:2]), *whole_texts])


@given(st.integers(0, 999), st.sampled_from([3, 8, 40]))
def test_any_tree_is_walked_rightly_from_any_cache(seed, pack_rows):
    model, random = wrapped("gemma"), Random(seed)
    trunk = tuple(random.choices(range(10, 14), k=30))
    forks = []
    for n_shared in random.choices(range(1, 31), k=5):
        tail = tuple(random.choices(range(10, 14), k=random.choice([0, 1, 6])))
        start, stop = sorted(random.choices(range(n_shared + len(tail) + 1), k=2))
        forks.append(Fork(n_shared, tail, TurnSpan("user", start, stop)))
    kv_cache = KVCache()
    with mock.patch.object(model.packed, "pack_rows", pack_rows):
        list(model.walk([PromptTree(Prompt((*trunk[: random.randrange(31)], 20), 0, 0))], [], kv_cache))
        assert_walks_plainly(model, [PromptTree(Prompt(trunk, 0, 0), tuple(forks))], kv_cache)
    assert kv_cache.ids == trunk


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_no_later_turn_affects_an_earlier_one(family, study):
    model = wrapped(family)
    axes, probes = me.circumplex(model, study).axes_at(3), me.probes(model, study)

    def read(texts):
        return me.read(model, axes, texts, probes=probes, emotions=["sad"], unchecked=True)

    whole, cut = read([chat(system="Be brief.")]), read([chat(TEXTS[:end], "Be brief.") for end in range(1, 6)])
    assert list(whole)[:8] == ["conversation", "turn", "role", "text", "valence", "arousal", "emotion", "sad"]
    assert whole["turn"].tolist() == [1, 2, 3, 4, 5] and whole["text"].tolist() == TEXTS
    lasts = cut.groupby("conversation").tail(1).reset_index(drop=True)
    pd.testing.assert_frame_equal(whole.iloc[:, 1:], lasts.iloc[:, 1:], atol=1e-3)
    assert (
        read(chat())["sad"][0] == pytest.approx(read(TEXTS[0])["sad"][0], abs=1e-3)
        and read(chat())["sad"][2] != read(TEXTS[2])["sad"][0]
    )


@pytest.mark.parametrize("step", [chat(TEXTS[:2]), AGENT_STEP], ids=["chat", "agent"])
def test_c11_the_work_grows_with_the_length_of_a_conversation_not_its_square(step, model, study, monkeypatch):
    axes, rows, characters = me.circumplex(model, study).axes, [], []
    render = Template._run
    monkeypatch.setattr(Template, "_run", lambda *given, **named: counted(render(*given, **named)))

    def counted(text):
        characters.append(len(text))
        return text

    def work(n_steps):
        rows.clear(), characters.clear()
        me.read(model, axes, [*chat(TEXTS[:2]), *step * n_steps])
        return np.array([sum(rows), sum(characters)])

    with model.packed.backbone.embed_tokens.register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel())):
        assert (work(20) < 11 * work(2)).all()


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "wizard", "content": "a"}, "the role is 'wizard'"),
        ({"role": "user"}, "needs a `role` and a `content`"),
        ({"role": "user", "content": None}, "must be text"),
        ("a", "needs a `role`"),
    ],
)
def test_a_malformed_message_is_named_by_conversation_and_turn(message, problem, finished, folders):
    model, chats = wrapped("gemma"), [chat(), [*chat(TEXTS[:2]), message]]
    for call in (
        lambda: model.cache(chats),
        lambda: me.read(model, me.Circumplex.load(finished / "circumplex").axes, chats),
    ):
        with pytest.raises(me.InputError, match=f"Conversation 1[:,] turn 2: .*{problem}"):
            call()


@pytest.fixture
def stored(finished, folders, study_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "results/gemma")
    Path("chats.jsonl").write_text(
        "".join(
            json.dumps({"messages": one}) + "\n" for one in (chat(system="Be brief."), chat(["</script><b>", "=1"]))
        )
    )
    return "--model", folders / "gemma", "--study", study_file


def test_json_lines_and_a_table_of_turns_give_the_same_rows(stored):
    cli("read", "chats.jsonl", "--csv", "turns.csv", "--html", "turns.html", "--unchecked", *stored)
    turns, page = pd.read_csv("turns.csv"), Path("turns.html").read_text()
    assert (
        ",".join(turns) == "conversation,turn,role,text,system_prompt,valence,arousal,emotion"
        and turns["conversation"].tolist() == [0] * 5 + [1] * 2
    )
    assert page.count("<img") == 2 and "Turn 5, user" in page and "</script><b>" not in page
    rows = [
        {"Conversation": name, "Role": m["role"].title(), "Content": m["content"]}
        for name, one in ((0, chat(system="Be brief.")), (1, chat(["</script><b>", "=1"])))
        for m in one
    ]
    pd.DataFrame(rows).to_csv("table.csv", sep=";", index=False)
    cli("read", "table.csv", "--csv", "again.csv", "--unchecked", *stored)
    pd.testing.assert_frame_equal(pd.read_csv("again.csv")[list(turns)], turns)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            '{"messages": []}\n{"messages": [{"role": "user", "content": 3}]}',
            "a.jsonl, row 2, conversation 1, turn 0",
        ),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "a"}]}\n{"text": "b"}',
            "row 2: a conversation needs `messages`",
        ),
        ("a.csv", "conversation,role,text\n1,user,a\n2,user,b\n1,assistant,c\n", "keep its rows together"),
        ("a.csv", "conversation,turn,role,text\n1,1,assistant,a\n1,0,user,b\n1,1,user,c\n", "out of order"),
    ],
)
def test_a_bad_file_of_conversations_gets_one_message(name, content, message, stored):
    Path(name).write_text(content)
    assert message in cli("read", name, *stored, status=2)


def test_a_table_of_job_titles_is_no_conversation(stored):
    Path("staff.csv").write_text("role,text\nnurse,Long shift.\n")
    assert "'Long shift.'" in cli("read", "staff.csv", *stored)


def test_a_transcript_may_pass_4096_tokens():
    model = me.load(tiny.model("llama", max_position_embeddings=16384), tokenizer=tiny.tokenizer("llama"))
    messages = chat([" ".join(story.text for story in short_stories()[at : at + 8]) for at in range(0, 152, 8)] * 2)
    tokens = me.probes(model, stories=short_stories()).tokens(model, messages, ["sad"])
    assert len(tokens) > 4096 and tokens["turn"].max() == 37 and torch.tensor(tokens["sad"]).isfinite().all()


def test_a_records_own_fields_are_kept_on_each_of_its_turns(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"id": 7, "text": "x", "messages": chat(["Hi.", "Hello."])}, indent=1))
    assert [(row.cells["id"], row.cells["input_text"], row.text) for row in Texts(tmp_path / "a.json").rows()] == [
        ("7", "x", "Hi."),
        ("7", "x", "Hello."),
    ]
