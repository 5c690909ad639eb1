"""Load a model's tokenizer, and prove that text survives it and that a chat model has its template."""

import json
import re
from typing import Any

from tokenizers.models import WordLevel
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from mi_emotions.errors import InputError
from mi_emotions.models.sources import Source

SAMPLE = "The bus left at 9, and we didn't catch it.\nNever mind!"
CHAT_NAME = re.compile(r"([-_](instruct|chat)|gemma.*-it)($|[-_])", re.IGNORECASE)
"""A model whose name matches this was tuned for chat."""
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")
"""A tokenizer whose end-of-text token is one of these was tuned for chat."""


def load_tokenizer(source: Source) -> Any:
    """Return the tokenizer of a model, with its chat template. An adapter takes from its base whatever it lacks."""
    if source.base and not any(source.folder.glob("tokenizer*.json")):
        tokenizer = load_tokenizer(source.base)
        adapter_template = _template_in_files(source, may_download=False)
        if adapter_template:
            tokenizer.chat_template = adapter_template
        return tokenizer

    tokenizer = source.pretrained(AutoTokenizer)
    # transformers may pick a class that gives no offsets, or one that rebuilds the tokenizer wrongly.
    is_usable = hasattr(tokenizer, "backend_tokenizer") and _read_back(tokenizer) == SAMPLE
    if not is_usable and source.file("tokenizer.json"):
        tokenizer = source.pretrained(PreTrainedTokenizerFast)
    require_vocabulary(tokenizer, source)
    require_faithful(tokenizer, source.name)
    if not tokenizer.chat_template:
        tokenizer.chat_template = _template_elsewhere(source, tokenizer)
    return tokenizer


def require_vocabulary(tokenizer: PreTrainedTokenizerBase, source: Source) -> Any:
    """Return the tokenizer, or refuse it if it has less than a hundredth of the model's vocabulary.

    With its files missing, transformers makes an empty tokenizer that reads every word as unknown.
    """
    model_vocabulary_size = getattr(source.config().get_text_config(), "vocab_size", 0)
    if tokenizer.vocab_size < model_vocabulary_size / 100:
        raise InputError(f"{source.name} has no tokenizer that fits it. Save the tokenizer beside the weights.")
    return tokenizer


def require_faithful(tokenizer: Any, name: str) -> None:
    """Refuse a tokenizer that gives no offsets, or that does not give a text back as it was."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer of {name} is a {type(tokenizer).__name__}, which cannot say where its tokens lie in a "
            "text. Use the model's tokenizer.json, with its chat template."
        )
    knows_few_words = isinstance(tokenizer.backend_tokenizer.model, WordLevel)  # as a toy model's does, by design
    if not knows_few_words and _read_back(tokenizer) != SAMPLE:
        raise InputError(
            f"Text does not survive the tokenizer of {name}: {SAMPLE!r} comes back as {_read_back(tokenizer)!r}. "
            "Check its files, and try the latest transformers."
        )


def _read_back(tokenizer: Any) -> str:
    """Return `SAMPLE` after it has been encoded and decoded, or an empty text if it cannot be encoded."""
    try:
        ids = tokenizer.encode(SAMPLE, add_special_tokens=False)
    except Exception:  # tokenizers raises nothing more specific for a character that it has no token for
        return ""
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()


def _template_elsewhere(source: Source, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return the chat template that is kept for a multimodal model's processor, or by an adapter's base.

    A base model has none. A chat model that has none is refused.
    """
    is_for_chat = bool(CHAT_NAME.search(source.name)) or tokenizer.eos_token in TURN_ENDS
    may_download = is_for_chat or source.is_multimodal()
    template = _template_in_files(source, may_download)
    if template:
        return template
    if source.base:
        return load_tokenizer(source.base).chat_template
    if is_for_chat:
        raise InputError(
            f"{source.name} is a chat model, to judge by its name or its end-of-text token, but it has no chat "
            "template. Put one beside the weights as chat_template.jinja. To run it on plain text, give `me.load` its "
            "tokenizer."
        )
    return None


def _template_in_files(source: Source, may_download: bool) -> str | None:
    """Return the chat template in the source's chat_template.jinja or chat_template.json, if it has either."""
    jinja_file = source.file("chat_template.jinja", may_download)
    if jinja_file:
        return jinja_file.read_text("utf-8")
    json_file = source.file("chat_template.json", may_download)
    if json_file:
        try:
            return json.loads(json_file.read_bytes())["chat_template"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"The chat_template.json of {source.name} is damaged.") from error
    return None
