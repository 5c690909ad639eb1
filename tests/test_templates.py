"""Every real chat template: our ids are its own, and each span holds its message."""

import json
import re
from functools import cache

import pytest
import templates
import tiny

from mi_emotions import InputError
from mi_emotions.data.messages import conversation_of
from mi_emotions.models.chat import Chat
from mi_emotions.models.turn_prompts import Asking, about_turn, as_seen_in, ending_in, turn_prompts

FOR_IMAGES = ("idefics2", "idefics3", "llava_next", "smolvlm")
"""These show only content that is a list of parts."""
ASKING = Asking("Well?", "It is")
TEXT_MODELS = [name for name in templates.NAMES if name not in FOR_IMAGES]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls, **more):
    return {"role": "assistant", "content": text, **({"tool_calls": list(calls)} if calls else {}), **more}


def call(call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": "track", "arguments": arguments}}


def result(call_id, text):
    return {"role": "tool", "content": text, "tool_call_id": call_id}


PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "What to find."}}}
TOOLS = [{"type": "function", "function": {"name": "track", "description": "Finds a thing.", "parameters": PARAMETERS}}]
TOOL_STEP = [assistant("", call("123456789", item="parcel", days=3)), result("123456789", 'lost\nfor "good"')]
REGULAR = {
    "system": [system("Be brief."), user("My kite tore."), assistant("Oh dear."), user("user")],
    "odd spacing": [user("  two\n\nparts 😀 "), assistant("\n assistant \n"), user("Again.\n"), assistant("Oh ")],
    "prefill": [system("Be brief."), user("Hi."), assistant("Well")],
    "written thoughts": [user("Hi."), assistant("<think>\nOne.\n</think>\n\nHello."), user("And?")],
    "thoughts": [user("Hi."), assistant("Hello.", reasoning_content="One."), user("And?")]
    + [assistant("So", reasoning_content="Two.")],
    "tools": [system("Be brief."), user("Where is it?"), *TOOL_STEP, assistant("Sorry."), user("Oh.")],
    "last tool": [user("Where is it?"), *TOOL_STEP],
}
IRREGULAR = {
    "open thought": [user("Hi."), assistant("<think>\nI wonder")],
    "a tag in a reply": [user("How does it end?"), assistant("With </think>, I believe."), user("Oh.")],
    "parallel calls": [user("Look."), assistant("Twice.", call("a", item="x"), call("b"), reasoning_content="Hm.")]
    + [result("a", "One."), result("b", "Two."), user("Stop.")],
    "out of turn": [assistant("Welcome."), user("One."), user("Two."), assistant("Three."), assistant("Four.")]
    + [system("Mind."), result("z", "Stray."), user("Five.")],
}


@cache
def shared_tokenizer():
    return tiny.tokenizer("llama")


def chat_of(name):
    tokenizer = shared_tokenizer()
    tokenizer.chat_template = templates.real(name)
    return Chat(tokenizer, 10**6)


def templates_own(chat, messages, tools):
    """Return the text that transformers gives, with the thought closed if the generation prompt opens one."""
    if "reasoning_content" not in chat.template.source:
        messages = [{key.replace("reasoning_content", "thinking"): value for key, value in m.items()} for m in messages]
    is_prefill = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not is_prefill, "continue_final_message": is_prefill, "enable_thinking": False}
    options |= {"tools": tools, "chat_template": chat.template.source, "tokenize": False}
    try:
        return chat.tokenizer.apply_chat_template(messages, **options)
    except TypeError:  # DeepSeek's takes arguments as a string.
        messages = json.loads(json.dumps(messages))
        for one in (one["function"] for m in messages for one in m.get("tool_calls", ())):
            one["arguments"] = json.dumps(one["arguments"])
        return chat.tokenizer.apply_chat_template(messages, **options)


def assert_holds(chat, ids, span, text):
    """A token may reach past a text's ends. A call is in the template's own notation, and a result may be JSON."""
    shown = "".join(chat.pieces(ids[span.start : span.stop]))
    if span.role == "tool_call":
        assert "track" in shown and ("parcel" not in text or "parcel" in shown)
        return
    if "</think>" in text:  # which a template may respace, or have had replaced
        assert re.fullmatch(r".{0,3}With\s*./think.\s*, I believe\..{0,3}", shown, re.DOTALL)
        return
    wanted = text.strip() if text.strip() in shown else json.dumps(text.strip())[1:-1]
    assert wanted in shown and len(shown.strip()) <= len(wanted) + 6, (shown, text)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_ids_are_the_templates_and_each_span_decodes_to_its_message(name):
    chat = chat_of(name)
    for kind, messages in (REGULAR | IRREGULAR).items():
        tools = TOOLS if kind == "tools" else None
        conversation = conversation_of({"messages": messages, "tools": tools})
        transcript = chat.transcript(conversation)
        texts = {(turn, role): text for turn, role, text in conversation.parts()}
        for span in transcript.turns:
            assert_holds(chat, transcript.ids, span, texts.pop((span.turn, span.role)))
        assert all(role in ("reasoning", "system") or text == "Twice." for (_, role), text in texts.items())
        assert bool(texts) == any("leaves out" in note for note in transcript.notes)

        is_repaired = any("leaves out" not in note for note in transcript.notes)
        if kind in REGULAR and not is_repaired:
            own = templates_own(chat, messages, tools)
            assert transcript.ids in [
                tuple(chat.tokenizer.encode(own + ending, add_special_tokens=False))
                for ending in ("", chat.template._before_answer)
            ], kind


@pytest.mark.parametrize("name", ["gemma4_v10", "llama3_2", "qwen2_5", "qwen3", "qwen3_5_think", "mistral_7b_v0_3"])
def test_a_template_with_a_place_for_tools_gets_them_as_they_are(name):
    assert chat_of(name).transcript(REGULAR["tools"]).notes == ()


@pytest.mark.parametrize("name", FOR_IMAGES)
def test_a_template_that_shows_no_string_is_refused(name):
    with pytest.raises(InputError, match="does not show a user's message that is given as a string"):
        chat_of(name)


@pytest.mark.parametrize(
    "name",
    "gemma gemma3 gemma4_v10 llama3_2 qwen2_5 qwen3 qwen3_5_think mistral mistral_7b_v0_3 mistral_medium_3_5".split()  # noqa: SIM905
    + ["gptoss", "smollm2", "smollm3"],
)
def test_a_fork_is_the_conversation_rendered_afresh_up_to_its_part(name):
    chat = chat_of(name)
    for messages in (REGULAR | IRREGULAR).values():
        conversation = conversation_of(messages)
        parts = [part for part in conversation.parts() if part.is_readable]
        tree = turn_prompts(chat, conversation, parts, [ASKING])
        seen = as_seen_in(conversation, tree.trunk).messages
        for part, fork in zip(parts, tree.forks, strict=True):
            so_far = [*seen[: part.turn], ending_in(seen[part.turn], part)]
            afresh = chat.transcript(so_far, *about_turn(part, ASKING))
            assert tree.whole(fork).ids == afresh.ids
            assert_holds(chat, afresh.ids, fork.text, part.text)
            assert "Well?" in chat.decode(afresh.ids[fork.text.stop :])


def decoded(name, messages):
    chat = chat_of(name)
    return chat.tokenizer.decode(chat.transcript(messages).ids)


@pytest.mark.parametrize(
    ("name", "prefill", "ending"),
    [
        ("mistral", "Well", "[/INST] Well"),
        ("mistral_v3", "Well", "[/INST]Well"),
        ("gemma3", "Well ", "model\nWell"),
        ("qwen2_5", "Well ", "assistant\nWell "),
        ("qwen3", "<think>\nHm.\n</think>\n\nWell", "assistant\n<think>\nHm.\n</think>\n\nWell"),
        ("qwen3", "<think>\nHm.\n</think>\n\n", "assistant\n<think>\nHm.\n</think>\n\n"),
        ("qwen3", "<think>\nI wonder", "assistant\n<think>\nI wonder"),
        ("deepseek_r1_distill", "<think>\nI wonder", "<｜Assistant｜><think>\nI wonder"),
    ],
)
def test_c4_a_prefill_ends_as_its_template_has_it(name, prefill, ending):
    assert decoded(name, [user("Hi."), assistant(prefill)]).endswith(ending)


def test_the_plain_renderings_are_as_documented(capsys):
    messages = [
        assistant("Welcome."),
        user("One."),
        user("Two."),
        assistant("Look.", call("a", n=1), reasoning_content="Hm."),
    ]
    assert decoded("gemma3", [*messages, result("a", "Lost."), system("Mind.")]).split("<start_of_turn>")[1:] == [
        "user\n...<end_of_turn>\n",
        "model\nWelcome.<end_of_turn>\n",
        "user\nOne.\n\nTwo.<end_of_turn>\n",
        'model\n<think>\nHm.\n</think>\n\nLook.\n[Tool call] track({"n": 1})<end_of_turn>\n',
        "user\n[Tool result] Lost.\n\n[System] Mind.<end_of_turn>\n",
        "model\n",
    ]
    said = capsys.readouterr().err
    assert all(said.count(word) == 1 for word in ("<think>", "[Tool call]", "[System]", "alternate"))


@pytest.mark.parametrize("name", ["llama3_2", "llama3"])
def test_a_control_token_in_any_part_stays_text(name):
    def count(text):
        arguments = {text: text}
        messages = [user("Go."), assistant(text, call("a", **arguments), reasoning_content=text), result("a", text)]
        return chat_of(name).transcript(messages).ids.count(shared_tokenizer().eos_token_id)

    assert count("<|eot_id|>") == count("word")
