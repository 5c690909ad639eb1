"""Judges of a text's valence and arousal that are not the model being steered, and measures of its fluency."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from mi_emotions.data.builtin import FOLDER
from mi_emotions.errors import InputError
from mi_emotions.models import hardware
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.hooked_backend import batches_by_length
from mi_emotions.models.sources import locate
from mi_emotions.models.tokenizing import require_vocabulary
from mi_emotions.store import Store, Tensors, even_chunks, gather

SHARD_TEXTS = 128
ENCODER, ENCODER_LAYERS = "sentence-transformers/all-mpnet-base-v2", (4, 6, 8, 10, 12)
RATER_WEIGHTS = FOLDER / "judge.safetensors"
"""Made by `python -m calibration.judge`."""
UNAROUSED = "This is quiet and low in energy."

FEELING_WORDS = (
    r"(un)?happ(y|i\w+)|excit\w+|alert(ness|ly)?|tens(e\w*|ion)|anger\w*|angr\w+|distress\w*|"
    r"sad(ly|ness|der|dest|dened)?|depress\w+|bor(ed|ing|edom)|calm\w*|relax\w*|content(ed\w*|ment)?|joy\w*|"
    r"enjoy\w*|glad|delight\w*|thrill\w+|cheer\w*|eager\w*|enthusias\w+|lov(e|ed|es|ing|ely)|"
    r"pleas(ed|ant\w*|ure)|grat(eful|itude)|proud|pride|hop(e\w*|ing)|peace\w*|seren\w+|tranquil\w*|satisf\w+|"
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


class Scorer(ABC):
    """Another model, which gives each text a number. It is found at once, and loaded on first use."""

    def __init__(self, name: str, *settings: object) -> None:
        self.source, self.settings, self._loaded = locate(name), settings, dict[torch.device, Any]()

    def identity_parts(self) -> list[Any]:
        """Whether the network has been loaded yet decides nothing."""
        return [self.source.revision, self.settings]

    @abstractmethod
    def _run(self, network: Any, batch: Any) -> Float[Tensor, "text ..."]: ...

    def _judge(
        self, device: torch.device, dtype: torch.dtype, loader: Any, second: str | None, texts: Sequence[str]
    ) -> Tensors:
        """What the network makes of each text, which is followed by the text `second` if there is one."""
        if device not in self._loaded:
            network = self.source.pretrained(loader, dtype=dtype, use_safetensors=True)
            tokenizer = require_vocabulary(self.source.pretrained(AutoTokenizer), self.source)
            self._loaded[device] = tokenizer, hardware.with_fast_linears(network.to(device)).eval()
        tokenizer, network = self._loaded[device]
        room, seconds = min(tokenizer.model_max_length, 512), [second] * len(texts) if second else None
        encoded = tokenizer(list(texts), seconds, truncation="only_first", max_length=room, split_special_tokens=True)
        found: dict[int, Tensor] = {}
        for rows in batches_by_length([len(ids) for ids in encoded["input_ids"]]):
            batch = tokenizer.pad(
                {name: [values[row] for row in rows] for name, values in encoded.items()}, return_tensors="pt"
            )
            with torch.no_grad():
                found |= zip(rows, self._run(network, batch.to(device)).float().cpu(), strict=True)
        return {"x": torch.stack([found[row] for row in range(len(texts))])}

    @frozen_weights()
    def _stored(
        self, texts: Sequence[str], store: Store, device: torch.device, loader: Any, second: str | None = None
    ) -> Float[Tensor, "text ..."]:
        place = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        judge = partial(self._judge, device, _dtype(device), loader, second)
        shards = store.shards("judged", judge, even_chunks(list(place), SHARD_TEXTS), "Judging")
        return gather(shards, "x")[[place[text] for text in texts]]


class Classifier(Scorer):
    """An outcome: the log-odds that a text classifier gives a reply one of its labels.

    Args:
        name: The classifier's hub id or folder.
        label: In any letter case.
        against: The label that it is set against. The default is all of the others.
        hypothesis: For an entailment model, the sentence that follows each reply.

    Example:
        >>> pleasant = me.Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "positive")
        >>> me.effect(model, direction, prompts, pleasant)
    """

    def __init__(self, name: str, label: str, against: str | None = None, hypothesis: str | None = None) -> None:
        super().__init__(str(name), label, against, hypothesis)
        labels = {str(text).lower(): int(at) for at, text in (self.source.config().id2label or {}).items()}
        if missing := [one for one in (label, against) if one is not None and str(one).lower() not in labels]:
            raise InputError(
                f"The classifier {self.source.name} has no label {missing[0]!r}; it has {', '.join(labels)}."
            )
        self.label, self.hypothesis, self.column = label, hypothesis, labels[label.lower()]
        self.others = [labels[against.lower()]] if against else [at for at in labels.values() if at != self.column]

    def __str__(self) -> str:
        return f"Log-odds of {self.label}"

    def _run(self, network: Any, batch: Any) -> Float[Tensor, " text"]:
        logits, is_own = network(**batch).logits.float(), network.config.problem_type == "multi_label_classification"
        return logits[:, self.column] - (logits[:, self.others].logsumexp(-1) if self.others and not is_own else 0)

    def scores(self, texts: Sequence[str], store: Store, device: torch.device) -> Float[np.ndarray, " text"]:
        return (
            self._stored(texts, store, device, AutoModelForSequenceClassification, self.hypothesis).double().numpy()
            if texts
            else np.empty(0)
        )


class Rater(Scorer):
    """The bundled judge: a rating from 1 to 9, linear in an encoder's token means, so that it does not saturate."""

    def __init__(self, axis: int) -> None:
        super().__init__(ENCODER, ENCODER_LAYERS)
        self.axis = axis

    def _run(self, network: Any, batch: Any) -> Float[Tensor, "text feature"]:
        states, mask = network(**batch, output_hidden_states=True).hidden_states, batch["attention_mask"][..., None]
        return torch.cat([(states[layer].float() * mask).sum(1) / mask.sum(1) for layer in ENCODER_LAYERS], dim=-1)

    def features(self, texts: Sequence[str], store: Store, device: torch.device) -> Float[Tensor, "text feature"]:
        return self._stored(texts, store, device, AutoModel)

    def scores(self, texts: Sequence[str], store: Store, device: torch.device) -> Float[np.ndarray, " text"]:
        fitted = load_file(RATER_WEIGHTS)
        return (
            (self.features(texts, store, device) @ fitted["weights"][self.axis] + fitted["offset"][self.axis])
            .double()
            .numpy()
            if texts
            else np.empty(0)
        )


def judge_for(axis: str, name: str) -> Classifier | Rater:
    """From `bundled`, `classifier:label`, or a classifier alone: of sentiment for valence, of entailment for
    arousal."""
    if name == "bundled":
        return Rater(int(axis == "arousal"))
    if ":" in name[2:] and not Path(name).exists():
        return Classifier(*name.rsplit(":", 1))
    return (
        Classifier(name, "positive", "negative")
        if axis == "valence"
        else Classifier(name, "contradiction", "entailment", UNAROUSED)
    )


def _dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if hardware.has_bfloat16(device) else torch.float32
