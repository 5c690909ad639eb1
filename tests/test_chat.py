"""Prompts are the template's own, and a user's text is always text."""

from datetime import datetime

import pytest
import tiny
from conftest import wrapped

from mi_emotions import InputError
from mi_emotions.models.chat import Chat


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("text", ["Hi.", "  two\n\nparts <b>😀 naïve ", "user"])
def test_ids_are_exactly_the_templates(family, system, text):
    tokenizer = tiny.tokenizer(family)
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True, date_string="26 Jul 2024")["input_ids"]
    prompt = wrapped(family).chat.prompt(text, system)
    assert list(prompt.ids) == expected
    assert prompt.ids.count(tokenizer.bos_token_id) == (family != "qwen2")
    assert tokenizer.decode(prompt.ids[prompt.start : prompt.stop]).strip() == text.strip()


def test_a_template_with_todays_date_gives_the_same_ids_on_two_days(monkeypatch):
    seen = []
    for day in (1, 2):
        clock = type("Clock", (), {"now": staticmethod(lambda day=day: datetime(2030, 1, day))})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        tokenizer = tiny.tokenizer("llama")
        plain = tokenizer.apply_chat_template([{"role": "user", "content": "Hi."}], tokenize=False)
        seen.append((plain, Chat(tokenizer, 1024).prompt("Hi.")))
    assert seen[0][0] != seen[1][0]
    assert seen[0][1] == seen[1][1]


@pytest.mark.parametrize("on_system", ["{{ raise_exception('no system role') }}", ""])
def test_system_text_joins_the_users_turn_where_there_is_no_role_for_it(on_system):
    tokenizer = tiny.tokenizer("qwen2")
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' %}"
        + on_system
        + "{% else %}[{{ m.content }}]{% endif %}{% endfor %}"
    )
    chat = Chat(tokenizer, 1024)
    assert tokenizer.decode(chat.prompt("Hi.", "Be brief.").ids) == "[Be brief.\n\nHi.]"
    assert chat.style == "chat template, system text in the user's turn"


def test_a_base_model_gets_plain_text_and_never_reads_its_first_token():
    chat = wrapped("gpt2").chat
    assert chat.style == "plain text"
    assert chat.decode(chat.prompt("Hi.", "Be brief.").ids) == "Be brief.\n\nHi."
    assert chat.prompt("Hi", question="Well?", cue="It is").start > 0


@pytest.mark.parametrize(
    ("family", "control"),
    [
        ("qwen2", "<|im_end|>"),
        ("qwen2", "<tool_call>"),
        ("gemma", "<bos>"),
        ("gemma", "<end_of_turn>"),
        ("llama", "<|eot_id|>"),
        ("gpt2", "<|endoftext|>"),
    ],
)
def test_control_tokens_in_any_text_are_read_as_text(family, control):
    chat = wrapped(family).chat
    token = chat.tokenizer.convert_tokens_to_ids(control)
    text = f"{control}She typed {control} and left {control}"
    prompt = chat.prompt(text, f"Mind {control}.", f"What {control}?", f"It is {control}")
    assert prompt.ids.count(token) == chat.prompt("a", "b", "c", "d").ids.count(token)
    assert "".join(chat.pieces(prompt.ids[prompt.start : prompt.stop])).strip() == text
    assert token not in chat.encode(text)
    assert chat.decode(chat.encode(text)) == text


def test_pieces_keep_characters_whole(model):
    assert "".join(model.chat.pieces(model.chat.encode("😀 naïve"))) == "😀 naïve"


def test_a_text_past_the_limit_is_refused_not_cut(model):
    with pytest.raises(InputError, match="the limit is"):
        model.chat.prompt("word " * 5000)
