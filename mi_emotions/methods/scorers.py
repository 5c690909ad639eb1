"""Judges of a text's valence and arousal that are not the model being steered, and measures of its fluency."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SHARD_TEXTS = 128
"""The most texts whose scores are stored in one file."""
MAX_TOKENS = 512
"""A judge reads at most this many tokens of a text."""
ENCODER = "sentence-transformers/all-mpnet-base-v2"
ENCODER_LAYERS = (4, 6, 8, 10, 12)
"""The layers of the encoder that the bundled judge reads."""
RATER_WEIGHTS = FOLDER / "judge.safetensors"
"""The weights of the bundled judge, which `python -m calibration.judge` makes."""
UNAROUSED = "This is quiet and low in energy."
"""The hypothesis that an entailment model tests a text against. An aroused text contradicts it."""

Loader = type[AutoModel] | type[AutoModelForSequenceClassification]
"""The class of `transformers` that loads a judge's network."""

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
    """Replace with "..." the words that name a feeling, and those in `also`, so that no score rests on them alone."""
    words = "|".join([FEELING_WORDS, *map(re.escape, also)])
    return re.sub(rf"\b({words})\b", "...", text, flags=re.IGNORECASE)


def repetition(tokens: Sequence[int]) -> float:
    """Return the share of tokens that occurred earlier in the same text, or NaN if there are no tokens."""
    if not tokens:
        return np.nan
    return 1 - len(set(tokens)) / len(tokens)


class Scorer(ABC):
    """Another model, which gives each text a number. It is found at once, and loaded on first use."""

    def __init__(self, name: str, *settings: object) -> None:
        self.source = locate(name)
        self.settings = settings
        self._loaded: dict[torch.device, tuple[Any, "PreTrainedModel"]] = {}
        """The tokenizer and the network, for each device that they have been used on."""

    def identity_parts(self) -> list[Any]:
        """Return what its stored scores depend on. Whether the network has been loaded yet is no part of that."""
        return [self.source.revision, self.settings]

    @abstractmethod
    def _run(self, network: "PreTrainedModel", batch: Mapping[str, Tensor]) -> Float[Tensor, "text ..."]:
        """Return what is stored for each text of a padded batch."""

    def _judge(
        self, device: torch.device, dtype: torch.dtype, loader: Loader, hypothesis: str | None, texts: Sequence[str]
    ) -> Tensors:
        """Return what the network makes of each text, which is followed by the `hypothesis` if there is one."""
        if device not in self._loaded:
            network = self.source.pretrained(loader, dtype=dtype, use_safetensors=True)
            tokenizer = require_vocabulary(self.source.pretrained(AutoTokenizer), self.source)
            self._loaded[device] = (tokenizer, hardware.with_fast_linears(network.to(device)).eval())
        tokenizer, network = self._loaded[device]

        max_length = min(tokenizer.model_max_length, MAX_TOKENS)
        hypotheses = [hypothesis] * len(texts) if hypothesis else None
        encoded = tokenizer(
            list(texts), hypotheses, truncation="only_first", max_length=max_length, split_special_tokens=True
        )
        lengths = [len(ids) for ids in encoded["input_ids"]]

        outputs: dict[int, Tensor] = {}
        for rows in batches_by_length(lengths):
            unpadded = {name: [values[row] for row in rows] for name, values in encoded.items()}
            batch = tokenizer.pad(unpadded, return_tensors="pt")
            with torch.no_grad():
                batch_outputs = self._run(network, batch.to(device)).float().cpu()
                outputs.update(zip(rows, batch_outputs, strict=True))
        return {"x": torch.stack([outputs[row] for row in range(len(texts))])}

    @frozen_weights()
    def _stored(
        self, texts: Sequence[str], store: Store, device: torch.device, loader: Loader, hypothesis: str | None = None
    ) -> Float[Tensor, "text ..."]:
        """Return the network's output for each text, through the store. A repeated text is judged once."""
        distinct_texts = list(dict.fromkeys(texts))
        row_of = {text: row for row, text in enumerate(distinct_texts)}
        judge = partial(self._judge, device, _dtype(device), loader, hypothesis)
        shards = store.shards("judged", judge, even_chunks(distinct_texts, SHARD_TEXTS), "Judging")
        return gather(shards, "x")[[row_of[text] for text in texts]]


class Classifier(Scorer):
    """An outcome: the log-odds that a text classifier gives a reply one of its labels.

    Args:
        name: The classifier's hub id or folder.
        label: The label whose log-odds are the outcome, in any letter case.
        against: The label that it is set against. The default is all of the others.
        hypothesis: The sentence that follows each reply, if the classifier is an entailment model.

    Example:
        >>> pleasant = me.Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "positive")
        >>> me.effect(model, direction, prompts, pleasant)
    """

    def __init__(self, name: str, label: str, against: str | None = None, hypothesis: str | None = None) -> None:
        super().__init__(str(name), label, against, hypothesis)
        id2label = self.source.config().id2label or {}
        columns = {str(text).lower(): int(column) for column, text in id2label.items()}
        for wanted in (label, against):
            if wanted is not None and str(wanted).lower() not in columns:
                raise InputError(
                    f"The classifier {self.source.name} has no label {wanted!r}; it has {', '.join(columns)}."
                )
        self.label = label
        self.hypothesis = hypothesis
        self.column = columns[label.lower()]
        if against:
            self.others = [columns[against.lower()]]
        else:
            self.others = [column for column in columns.values() if column != self.column]

    def __str__(self) -> str:
        return f"Log-odds of {self.label}"

    def _run(self, network: "PreTrainedModel", batch: Mapping[str, Tensor]) -> Float[Tensor, " text"]:
        logits = network(**batch).logits.float()
        is_multi_label = network.config.problem_type == "multi_label_classification"
        if is_multi_label or not self.others:  # the label's logit is then its log-odds already
            return logits[:, self.column]
        return logits[:, self.column] - logits[:, self.others].logsumexp(-1)

    def scores(self, texts: Sequence[str], store: Store, device: torch.device) -> Float[np.ndarray, " text"]:
        """Return the log-odds of the label for each text."""
        if not texts:
            return np.empty(0)
        log_odds = self._stored(texts, store, device, AutoModelForSequenceClassification, self.hypothesis)
        return log_odds.double().numpy()


class Rater(Scorer):
    """The bundled judge, which rates valence (`axis` 0) or arousal (`axis` 1) from 1 to 9.

    The rating is linear in an encoder's mean activations over tokens, so that it does not saturate.
    """

    def __init__(self, axis: int) -> None:
        super().__init__(ENCODER, ENCODER_LAYERS)
        self.axis = axis

    def _run(self, network: "PreTrainedModel", batch: Mapping[str, Tensor]) -> Float[Tensor, "text feature"]:
        hidden_states = network(**batch, output_hidden_states=True).hidden_states
        mask = batch["attention_mask"][..., None]
        token_means = [(hidden_states[layer].float() * mask).sum(1) / mask.sum(1) for layer in ENCODER_LAYERS]
        return torch.cat(token_means, dim=-1)

    def features(self, texts: Sequence[str], store: Store, device: torch.device) -> Float[Tensor, "text feature"]:
        """Return each text's mean activations at the encoder's chosen layers, side by side."""
        return self._stored(texts, store, device, AutoModel)

    def scores(self, texts: Sequence[str], store: Store, device: torch.device) -> Float[np.ndarray, " text"]:
        """Return the rating of each text."""
        fitted = load_file(RATER_WEIGHTS)
        if not texts:
            return np.empty(0)
        ratings = self.features(texts, store, device) @ fitted["weights"][self.axis] + fitted["offset"][self.axis]
        return ratings.double().numpy()


def judge_for(axis: str, name: str) -> Classifier | Rater:
    """Return the judge of an axis from its name, which is `bundled`, `classifier:label` or a classifier alone.

    A classifier alone is taken to be a sentiment model for valence, and an entailment model for arousal.
    """
    if name == "bundled":
        return Rater(1 if axis == "arousal" else 0)
    has_label = ":" in name[2:] and not Path(name).exists()  # the colon of a drive letter does not count
    if has_label:
        classifier, label = name.rsplit(":", 1)
        return Classifier(classifier, label)
    if axis == "valence":
        return Classifier(name, "positive", against="negative")
    return Classifier(name, "contradiction", against="entailment", hypothesis=UNAROUSED)


def _dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if hardware.has_bfloat16(device) else torch.float32
