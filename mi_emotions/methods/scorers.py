"""Judges of a text's valence and arousal that are not the model being steered, and measures of its fluency."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from mi_emotions.errors import InputError
from mi_emotions.models import hardware
from mi_emotions.models.plain import batches_by_length
from mi_emotions.models.sources import locate
from mi_emotions.store import Store, Tensors, even_chunks, gather

SHARD_TEXTS = 128
UNAROUSED = "This is quiet and low in energy."

FEELING_WORDS = (
    r"happ\w+|unhapp\w+|excit\w+|alert\w*|tens(e\w*|ion)|anger\w*|angr\w+|distress\w*|"
    r"sad(ly|ness|der|dest|dened)?|depress\w+|bor(ed|ing|edom)|calm\w*|relax\w*|content(ed\w*|ment)?|joy\w*|"
    r"enjoy\w*|glad|delight\w*|thrill\w+|cheer\w*|eager\w*|enthusias\w+|lov(e|ed|es|ing|ely)|"
    r"pleas(ed|ant\w*|ure)|grat(eful|itude)|proud|pride|hope\w*|peace\w*|seren\w+|tranquil\w*|satisf\w+|"
    r"comfort\w*|bliss\w*|ecsta\w+|elat(ed|ion)|exhilarat\w+|anticipation|fear\w*|afraid|scared|"
    r"terr(or|if\w+)|anxi\w+|nervous\w*|worr\w+|panic\w*|dread\w*|stress\w*|frustrat\w+|fur(y|ious\w*)|rage|"
    r"hat(e|ed|red)|annoy\w+|irritat\w+|upset|despair\w*|desperat\w+|grie(f|v\w+)|sorrow\w*|miser\w+|"
    r"lonel\w+|melanchol\w+|gloom\w*|disappoint\w+|guilt\w*|shame\w*|regret\w*|uneas\w+|overwhelm\w+"
)


def mask_feelings(text: str, also: Collection[str] = ()) -> str:
    """Without the words that name a feeling, so that a score cannot rest on those alone."""
    return re.sub(rf"\b({'|'.join([FEELING_WORDS, *map(re.escape, also)])})\b", "...", text, flags=re.IGNORECASE)


def repetition(tokens: Sequence[int]) -> float:
    """The share of tokens that occurred earlier in the same text."""
    return 1 - len(set(tokens)) / len(tokens) if tokens else np.nan


class Scorer:
    """Log-odds of `positive` over `negative`, or of contradicting a `hypothesis` over entailing it."""

    def __init__(self, name: str, device: torch.device, hypothesis: str | None = None) -> None:
        self.source, self.device, self.hypothesis = locate(name), device, hypothesis
        labels = {str(label).lower(): int(at) for at, label in (self.source.config().id2label or {}).items()}
        wanted = ("contradiction", "entailment") if hypothesis else ("positive", "negative")
        if not set(wanted) <= set(labels):
            raise InputError(f"The scorer {name} needs the labels {' and '.join(wanted)}; it has {', '.join(labels)}.")
        self.columns = [labels[label] for label in wanted]
        self.dtype = torch.bfloat16 if hardware.has_bfloat16(device) else torch.float32

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        network = self.source.pretrained(AutoModelForSequenceClassification, dtype=self.dtype, use_safetensors=True)
        return self.source.tokenizer(), hardware.with_fast_linears(network).to(self.device).eval()

    @torch.no_grad()
    def _log_odds(self, texts: Sequence[str]) -> Float[Tensor, " text"]:
        tokenizer, network = self._loaded
        seconds = [self.hypothesis] * len(texts) if self.hypothesis else None
        room = min(tokenizer.model_max_length, 512)
        encoded = tokenizer(list(texts), seconds, truncation="only_first", max_length=room, split_special_tokens=True)
        odds = torch.empty(len(texts), device=self.device)
        for rows in batches_by_length([len(ids) for ids in encoded["input_ids"]]):
            batch = tokenizer.pad(
                {name: [values[row] for row in rows] for name, values in encoded.items()}, return_tensors="pt"
            )
            logits = network(**batch.to(self.device)).logits.float()
            odds[rows] = logits[:, self.columns[0]] - logits[:, self.columns[1]]
        return odds.cpu()

    def __call__(self, texts: Sequence[str], store: Store, label: str = "Scoring") -> Float[np.ndarray, " text"]:
        def compute(shard: Sequence[str]) -> Tensors:
            return {"odds": self._log_odds(shard)}

        place = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        key = self.source.revision, self.hypothesis, str(self.dtype)
        shards = store.map("scores", key, even_chunks(list(place), SHARD_TEXTS), compute, label)
        return gather(shards, "odds").double().numpy()[[place[text] for text in texts]] if shards else np.empty(0)
