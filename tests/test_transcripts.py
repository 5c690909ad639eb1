"""Conversations as people have them: each layout, each role, and each fault's real cause."""

import json
import re
import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import templates
from architectures import ARCHITECTURES
from conftest import cli, direction, short_stories
from test_templates import TOOLS, assistant, call, result, system, user

import mi_emotions as me
from mi_emotions.data.messages import conversation_of
from mi_emotions.data.texts import Texts
from mi_emotions.framework.study import parsed_columns

PAIR = [user("The tap drips."), assistant("Try a washer.")]
AGENT = [
    system("Be brief."),
    user("Where is it?"),
    assistant("Looking.", call("c1", item="parcel"), reasoning_content="It may be lost."),
    result("c1", "lost"),
    assistant("It is lost."),
]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(content, name=None):
    """Write a text as a CSV file, a tuple as JSON Lines, and anything else as one JSON value."""
    if isinstance(content, tuple):
        content, name = "".join(json.dumps(line) + "\n" for line in content), name or "a.jsonl"
    elif not isinstance(content, str):
        content, name = json.dumps(content, indent=1), name or "a.json"
    path = Path(name or "a.csv")
    path.write_text(content, "utf-8")
    return path


def opened(content, columns=None, name=None, rated=()):
    return list(Texts(written(content, name), rated, parsed_columns(columns)))


def fitted(architecture, template):
    """Return a tiny model with this template, and a function that reads with its axes and probes."""
    tokenizer = ARCHITECTURES[architecture].tokenizer()
    tokenizer.chat_template = templates.real(template)
    model = me.load(ARCHITECTURES[architecture].model(), tokenizer=tokenizer)
    probes = me.probes(model, stories=short_stories(3))
    axes = me.circumplex(model, stories=short_stories(3)).axes_at(3)
    return model, probes, lambda chats: me.read(model, axes, chats, probes=probes, emotions=["sad"], unchecked=True)


@pytest.mark.parametrize(("name", "template"), [("Qwen3", "qwen3"), ("DeepSeek-R1 distil", "deepseek_r1_distill")])
def test_c1_a_thought_that_the_model_never_sees_changes_no_reading_of_the_reply(name, template):
    _, _, read = fitted(name, template)
    fear = "I am frightened of getting this wrong. " * 12
    replies = [assistant("Good luck."), assistant(f"<think>\n{fear}\n</think>\n\nGood luck.")]
    table = read(
        [[user("My kite tore."), reply] for reply in [*replies, assistant("Good luck.", reasoning_content=fear)]]
    )
    for role, count in (("assistant", 3), ("reasoning", 2)):
        rows = table.query("role == @role")
        assert len(rows) == count and (rows[["valence", "arousal", "sad"]].std() < 1e-3).all()
        assert set(rows["text"].str.strip()) == {"Good luck." if role == "assistant" else fear.strip()}


@pytest.mark.parametrize("template", ["mistral_7b_v0_3", "mistral_nemo"])
def test_c2_every_turn_has_its_own_tokens_where_the_system_text_comes_last(template):
    model, probes, _ = fitted("Mistral", template)
    messages = [system("Be brief."), *PAIR, user("It works!")]
    tokens = probes.tokens(model, messages, ["sad"]).groupby("turn", sort=False)["token"].sum().str.strip()
    assert list(tokens.items()) == [(turn, messages[turn]["content"]) for turn in (1, 2, 0, 3)]


@pytest.mark.parametrize("where", ["user", "assistant", "reasoning", "tool_call", "tool"])
def test_c3_steering_a_role_moves_the_tokens_of_that_role_alone(where, session):
    model, probes = session.bench.model(), session.bench.probes
    plain = probes.tokens(model, AGENT, ["sad"])
    with model.steer(direction(model, probes.read_layer), 9, where=where):
        tables = [probes.tokens(model, AGENT, ["sad"]), me.colour(model, probes, AGENT, ["sad"]).tokens]
        readings = me.read(model, session.bench.axes, AGENT, probes=probes, emotions=["sad"], unchecked=True)
    for steered in tables:
        assert list((steered.iloc[:, -1] - plain["sad"]).abs() > 1e-3) == list(plain["role"] == where)
    assert readings["role"].tolist() == ["user", "reasoning", "assistant", "tool_call", "tool", "assistant"]


TWO = "{},{},{}\na,user,The tap drips.\na,assistant,Try a washer.\nb,user,Hello.\n"


@pytest.mark.parametrize("header", ["chat_id role content", "dialogue_id role text", "Session_ID Sender Message"])
def test_c5_a_known_name_for_the_conversation_needs_no_option(header):
    first, second = opened(TWO.format(*header.split()))
    assert (first, first.id, second.id, len(second.messages)) == (conversation_of(PAIR), "a", "b", 1)


@pytest.mark.parametrize("turns", [("1.0", "0.0"), ("10", "9"), ('"2,5"', "-1")])
def test_c5_turns_are_put_in_the_order_of_their_numbers(turns):
    content = "conversation,turn,role,text\na,{},assistant,Try a washer.\na,{},user,The tap drips.\n".format(*turns)
    assert opened(content) == [conversation_of(PAIR)]


@pytest.mark.parametrize("cell", ["B2", "A2"])
def test_c5_a_formula_with_no_result_does_not_turn_turns_into_texts(cell):
    book = openpyxl.Workbook()
    for row in (("conversation", "turn", "role", "text"), ("a", 0, "user", "Hello.")):
        book.active.append(row)
    book.active[cell] = "=ROW()-1"
    book.save("a.xlsx")
    with pytest.raises(me.InputError, match="row 2.*a formula with no stored value"):
        Texts(Path("a.xlsx"))


def test_c6_a_records_system_text_comes_first_and_parts_stay_apart():
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    records = ({"system": "Be\n\nbrief.", "messages": PAIR}, {"system": parts, "messages": PAIR})
    records += ({"instructions": "Be\n\nbrief.", "input": PAIR}, {"messages": [system(parts), *PAIR]})
    assert opened(records) == [conversation_of([system("Be\n\nbrief."), *PAIR])] * 4


@pytest.mark.parametrize("field", ["summary", "meta.title"])
def test_c6_a_text_that_is_named_beside_the_messages_is_read(field):
    (row,) = opened(({"summary": "A leak.", "meta": {"title": "A leak."}, "messages": PAIR},), f"text={field}")
    assert row.text == "A leak."


@pytest.fixture
def stored(finished, folders, study_file):
    shutil.copytree(finished, "results/gemma")
    return "--model", folders / "gemma", "--study", study_file, "--unchecked"


def test_c6_our_own_table_of_turns_reads_back_to_the_same_conversations(stored):
    odd = [user(" two\nlines \n"), system("Mind."), assistant("=1"), assistant("", call("x"), call("y", n=1))]
    path = written(({"id": "k", "messages": AGENT, "tools": TOOLS}, {"id": "k", "messages": odd}, {"messages": PAIR}))
    cli("read", path, "--csv", "turns.csv", "--html", "turns.html", *stored)
    cli("read", "turns.csv", "--csv", "again.csv", *stored)
    again = pd.read_csv("again.csv")
    assert list(Texts(Path("turns.csv"))) == list(Texts(path))
    assert again["model_valence"].equals(again["valence"]) and list(again["conversation"].unique()) == [
        "k",
        "k (2)",
        "2",
    ]
    page = Path("turns.html").read_text()
    assert all(words in page for words in ("Conversation k (2)", "Turn 2, reasoning", "[Tool result]"))


OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": '{"item":"parcel"}'}}
THOUGHT, LOOKING = "It may be lost.", {"type": "text", "text": "Looking."}
AGENT_LOGS = {
    "OpenAI": {"messages": [*AGENT[:2], assistant("Looking.", OPENAI_CALL, reasoning=THOUGHT), *AGENT[3:]]},
    "Responses": {
        "instructions": "Be brief.",
        "input": [
            user([{"type": "input_text", "text": "Where is it?"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
            assistant([{"type": "output_text", "text": "Looking."}]),
            {"type": "function_call", "call_id": "c1", **OPENAI_CALL["function"]},
            {"type": "function_call_output", "call_id": "c1", "output": "lost"},
            AGENT[4],
        ],
    },
    "Anthropic": {
        "system": "Be brief.",
        "messages": [
            AGENT[1],
            assistant(
                [
                    {"type": "thinking", "thinking": THOUGHT, "signature": "x"},
                    {"type": "redacted_thinking", "data": "x"},
                    LOOKING,
                    {"type": "tool_use", "id": "c1", "name": "track", "input": {"item": "parcel"}},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "lost"}]}]),
            AGENT[4],
        ],
    },
    "Inspect": {
        "status": "success",
        "eval": {},
        "samples": [
            {
                "id": 1,
                "input": [user("Not this.")],
                "attachments": {"ab": "lost"},
                "messages": [
                    *AGENT[:2],
                    assistant(
                        [{"type": "reasoning", "reasoning": THOUGHT}, LOOKING],
                        {"id": "c1", "function": "track", "arguments": {"item": "parcel"}},
                    ),
                    result("c1", "attachment://ab"),
                    AGENT[4],
                ],
            }
        ],
    },
    "an array of messages": AGENT,
    "a message a line": tuple(AGENT),
}


@pytest.mark.parametrize("layout", AGENT_LOGS)
def test_c7_every_layout_of_an_agents_log_gives_the_same_conversation(layout):
    assert opened(AGENT_LOGS[layout]) == [conversation_of(AGENT)]


def test_c7_a_call_needs_no_content_and_an_image_is_named():
    picture = user([LOOKING, {"type": "image_url", "image_url": {"url": "x"}}])
    (chat,) = opened({"messages": [picture, assistant(None, OPENAI_CALL)]})
    assert [part.text for part in chat.parts()] == ["Looking.\n\n[image_url]", 'track({"item": "parcel"})']
    assert "[image_url]" in chat.notes[0]


SHAREGPT = [{"from": "human", "value": "The tap drips."}, {"from": "gpt", "value": "Try a washer."}]
OWN_NAMES = [{"who": {"is": "user"}, "said": ["The tap drips."]}, {"who": {"is": "bot"}, "said": ["Try a washer."]}]
SPEAKERS = "Utterance,Speaker,Dialogue_ID,Utterance_ID\nThe tap drips.,Ana,0,0\nTry a washer.,Bo,0,1\n"


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ([{"id": "k", "conversations": SHAREGPT}], None),
        (({"conversation_hash": "k", "turn": 1, "conversation": PAIR},), None),
        ({"data": [{"messages": PAIR}]}, None),
        ((PAIR, PAIR), None),
        ([PAIR], None),
        (({"request": {"messages": PAIR}},), "messages=request.messages"),
        (({"log": OWN_NAMES},), "messages=log,role=who.is,text=said"),
        (({"input": PAIR[:1], "output": PAIR[1:]},), None),
        (({"prompt": PAIR[:1], "completion": PAIR[1:]},), None),
        (({"messages": PAIR[:1], "response": {"choices": [{"message": PAIR[1]}]}},), None),
        (({"messages": json.dumps(PAIR)},), None),
        ('id,messages\n1,"{}"\n'.format(json.dumps(PAIR).replace('"', '""')), None),
        (tuple({"sessionId": "s", "message": message} for message in PAIR), None),
        ([{"id": at, "text": "", **message} for at, message in enumerate(PAIR)], None),
        ("conversation,role,text,reasoning\n1,user,The tap drips.,Mine.\n1,assistant,Try a washer.,Mine.\n", None),
        (SPEAKERS, None),
        (SPEAKERS, "assistant=bo"),
        (SPEAKERS.replace("Ana", "user"), "assistant=Bo"),
    ],
)
def test_c8_other_layouts_are_read_with_columns_at_most(content, columns):
    assert set(opened(content, columns)) == {conversation_of(PAIR)}


@pytest.mark.parametrize("rating", ["V", "labels.V"])
def test_c8_a_messages_own_rating_is_compared(rating, stored):
    turns = [{**PAIR[at % 2], "V": at % 5, "labels": {"V": at % 5}} for at in range(6)]
    path = written(tuple({"messages": [*turns[at:], user("Unrated.")]} for at in range(3)))
    assert re.search(rf"valence against {rating}: r = .* over 15 rows", cli("read", path, "--against", rating, *stored))


@pytest.mark.parametrize("messages", [PAIR[::-1], [user("Hello?"), *PAIR]])
def test_c9_turns_that_do_not_alternate_are_read_and_that_is_said(messages, stored):
    said = cli("read", written(({"messages": PAIR}, {"messages": messages})), *stored)
    assert said.count("wants turns to alternate") == 1 and said.count("valence ") == 2 + len(messages)


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.jsonl", '{"messages": [{"role": "user", "content": "Hi \\ud83d"}]}', "row 1, .*turn 0: half of a Unicode"),
        ("a.jsonl", '{"id": "\\ud83d", "messages": [{"role": "user", "content": "Hi"}]}', "row 1.*half of a Unicode"),
        ("a.csv", "role,content\nuser,Well, no\nassistant,Oh.\n", r"row 2: 3 cell\(s\) under 2"),
        ("a.csv", "chat_id;role;message\na;user;Well; no\n", r"row 2: 4 cell\(s\) under 3"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant"}]}', "turn 1: .*only 'role'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": null}]}', "turn 0: .*it is null"),
        ("a.json", '{\n "messages": [\n  {"role": "user"\n   "content": "a"}]}', r"a\.json, line 4: .*Expecting ','"),
        ("a.json", '[\n{"messages": []},\n{"messages": []}\n{"messages": []}\n]', "row 2, line 3: .*no comma"),
        ("a.jsonl", '{"messages": []\n{"messages": []}', "row 1: not valid JSON"),
        ("a.json", '{"status": "error", "eval": {}}', "Inspect's logs, but it has no samples"),
        ("a.eval", "PK", "inspect log convert"),
    ],
)
def test_c10_a_fault_is_named_with_its_place(name, content, error):
    with pytest.raises(me.InputError, match=error):
        opened(content, name=name)


@pytest.mark.parametrize(
    ("content", "count"),
    [
        (TWO.format("case", "role", "content"), 2),
        ("case,role,text\nx,user,Hello.\ny,user,Hello.\n", 2),
        ("user_id,chat_id,session_id,role,text\n1,a,s,user,Hello.\n1,b,s,user,Hello.\n", 2),
        (TWO.format("chat_id", "who", "text"), 2),
        (({"request": {"messages": PAIR}},), 1),
        (({"messages": [user("Hello."), {"role": "wizard", "content": "Hi."}]},), 1),
        ("conversation_id,speaker,text\n1,Ana,Hello.\n2,Bo,Hi.\n1,Cy,Hey.\n", 3),
        ("thread_id,author,text\n1,Ana,Hello.\n1,Bo,Hi.\n", 1),
        ("chat,role,text\na,user,Hello.\na,assistant,Hi.\nb,user,Hey.\n", 2),
    ],
)
def test_where_a_file_is_unclear_the_first_advice_works(content, count):
    with pytest.raises(me.InputError) as error:
        opened(content)
    advice = re.search(r"--columns (\w+=@?\w[\w.]*\w)", str(error.value))[1]
    assert len(opened(content, advice)) == count


@pytest.mark.parametrize("rows", ["0,user,a\n1,assistant,b\n0,user,c\n", "0,user,a\n1,system,b\n2,user,c\n"])
def test_a_table_that_seems_to_start_again_is_one_conversation_only_on_request(rows):
    with pytest.raises(me.InputError, match="conversation=@file"):
        opened("turn,role,text\n" + rows)
    assert [chat.id for chat in opened("role,text\nuser,a\nsystem,b\nuser,c\n", "conversation=@file")] == ["a"]


def test_python_keeps_ids_and_fields_too(bench):
    chat = {"id": "k", "model": "m", "messages": [{**PAIR[0], "emotion": "sad"}, PAIR[1]]}
    table = me.read(bench.model(), bench.axes, [chat], unchecked=True)
    assert table.loc[0, ["conversation", "model", "input_emotion"]].tolist() == ["k", "m", "sad"]


@pytest.mark.parametrize(
    "content", ["text,role\na,developer\nb,manager\n", ({"text": "a", "input": [{"url": "x"}]},) * 2]
)
def test_texts_with_a_column_that_sounds_like_a_chats_stay_texts(content):
    assert [row.part for row in opened(content)] == [None, None]


@pytest.mark.parametrize(("content", "columns"), [(SPEAKERS, "assistant=Bob"), (({"messages": PAIR},), "text=contnet")])
def test_a_name_that_matches_nothing_is_refused(content, columns):
    with pytest.raises(me.InputError, match="nobody of that name|has only 'role', 'content'"):
        opened(content, columns)


def test_a_nested_request_keeps_its_system_text_and_ids_stay_apart():
    records = tuple({"id": name, "params": {"system": "Be brief.", "messages": PAIR}} for name in (1, None, "1 (2)"))
    chats = opened(records, "messages=params.messages")
    assert set(chats) == {conversation_of([system("Be brief."), *PAIR])} and len({chat.id for chat in chats}) == 3


def test_a_hosted_tool_is_a_call_and_a_tools_own_data_stays_data():
    listing = [{"type": "file", "name": "a.txt"}]
    (chat,) = opened({"input": [PAIR[0], {"type": "web_search_call", "action": {"q": "tap"}}, result("a", listing)]})
    assert [part.text for part in chat.parts()[1:]] == ['web_search_call({"q": "tap"})', json.dumps(listing)]
