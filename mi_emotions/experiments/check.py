"""Check, on the user's own weights, each thing that the experiments take for granted."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import CheckError, InputError
from mi_emotions.experiments.results import LIBRARIES
from mi_emotions.experiments.settings import Study
from mi_emotions.methods.anchors import Anchors
from mi_emotions.models import patching
from mi_emotions.models.agreement import relative_error, tolerance
from mi_emotions.models.backend import Branch, Metric
from mi_emotions.models.directions import Direction
from mi_emotions.models.loading import load
from mi_emotions.models.model import Model
from mi_emotions.models.plain import Plain
from mi_emotions.store import Store

SHORT, LONG = "Hi.", "After a long week of waiting, the letter about the job finally arrived this morning."
LOG_PROBABILITIES = Metric(lambda logits: logits.log_softmax(-1))
LONGEST_WINDOW = 1024


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok    ' if self.passed else 'FAILED'} {self.name}: {self.detail}"


def _agree(
    model: Model, found: Float[Tensor, "... n"], expected: Float[Tensor, "... n"], what: str
) -> tuple[bool, str]:
    error, limit = relative_error(found, expected), tolerance(model.dtype)
    return error <= limit, f"{what} differ by {error:.1e} (limit {limit:g})"


def _finite(model: Model) -> tuple[bool, str]:
    largest = torch.stack(
        [h.abs().max() for (h,) in model.cache(LONG).values()] + [model.score(LONG, LOG_PROBABILITIES).abs().max()]
    ).max()
    return bool(largest.isfinite()), f"the largest activation is {float(largest):.3g} in {model.dtype}"


def _logits(model: Model) -> tuple[bool, str]:
    if model.network is None or model.is_altered:
        return True, "skipped: there is no plain model to compare with"
    ids = model.chat.prompt(LONG).ids
    with torch.no_grad():
        plain = model.network(torch.tensor([ids], device=model.device)).logits[0, -1].float()
    hooked = Plain(model.lens).score([[Branch(ids)]], LOG_PROBABILITIES)[0]
    return _agree(model, hooked, plain.log_softmax(-1), "hooked and plain logits")


def _padding(model: Model) -> tuple[bool, str]:
    if model.is_altered:
        return True, "skipped: the model is hooked or steered"
    last = model.n_layers - 1
    together, alone = (model.cache(texts, [last])[last][0] for texts in ([SHORT, LONG], [SHORT]))
    return _agree(model, together[-1], alone[-1], "a prompt in a batch and alone")


def _packed_sweep(model: Model) -> tuple[bool, str]:
    if model.fast is None or model.is_altered:
        return True, "skipped: this model runs on the plain loop"
    clean, corrupted = (prompt.ids for prompt in model.prompts([LONG, SHORT]))
    window = max(filter(None, model.fast.windows), default=0)
    beyond_window = [[Branch(clean * (window // len(clean)) + clean * 2)]] if 0 < window <= LONGEST_WINDOW else []
    scores = []
    for backend in (model.fast, Plain(model.lens)):
        swept = patching.sweep(
            backend,
            [(clean, corrupted)],
            [0, model.n_layers // 2, model.n_layers - 1],
            LOG_PROBABILITIES,
            "last",
        )
        scores.append(
            torch.cat(
                [
                    swept.effects[0] + swept.corrupted,
                    *(backend.score([g], LOG_PROBABILITIES) for g in beyond_window),
                ]
            )
        )
    return _agree(model, scores[0], scores[1], "the packed sweep and the plain loop")


def _steering_site(model: Model) -> tuple[bool, str]:
    layer = model.n_layers // 2
    before = model.cache(SHORT, [layer])[layer][0]
    push = before[-1].roll(1)
    with model.steer(Direction.along("check", push, layer, model.id), 1):
        after = model.cache(SHORT, [layer])[layer][0]
    return _agree(
        model,
        after,
        torch.cat([before[:-1], before[-1:] + push]),
        "the steered site and the read one plus the push",
    )


CHECKS: dict[str, Callable[[Model], tuple[bool, str]]] = {
    "finite": _finite,
    "logits": _logits,
    "padding": _padding,
    "packed sweep": _packed_sweep,
    "steering site": _steering_site,
}


def load_for(model: Any, study: Study) -> Model:
    """A name is loaded as the study says. A model that is already loaded must not contradict it."""
    if isinstance(model, str | Path):
        return load(model, device=study.device, dtype=study.dtype, revision=study.revision)
    model = load(model)
    same_dtype = study.dtype in ("auto", str(model.dtype).removeprefix("torch."))
    if not same_dtype or study.device.partition(":")[0] not in ("auto", model.device.type):
        raise InputError(f"{model} is not in the dtype or on the device asked for: pass those to `load`.")
    return model


def check(model: Any, study: Study | None = None, **options: Any) -> list[Check]:
    """Run every check, and say how each went."""
    study = (study or Study()).updated(**options)
    model = load_for(model, study)
    checks = []
    for name, run in CHECKS.items():
        checks.append(Check(name, *run(model)))
        if not checks[0].passed:
            return checks
    try:
        anchors = Anchors.build(model.chat, study.anchor_words())
    except InputError as error:
        return [*checks, Check("anchors", False, str(error).partition(": ")[2])]
    dropped = sorted({word for words in anchors.dropped.values() for word in words})
    return [
        *checks,
        Check(
            "anchors",
            True,
            f"{len(anchors.words)} are single tokens; dropped: {', '.join(dropped) or 'none'}",
        ),
    ]


def begin(model: Model, store: Store | str | Path | None) -> tuple[Model, Store]:
    """How every experiment starts: on a model that has passed the checks, once for its weights and libraries."""
    if model.is_altered:
        store = Store()
    elif not isinstance(store, Store):
        store = Store(store)

    def run_checks(_: str) -> dict[str, Tensor]:
        for name, run in CHECKS.items():
            passed, detail = run(model)
            if not passed:
                raise CheckError(f"Check {name!r} failed on {model.id.name}: {detail}.")
        return {}

    if not model.checked:
        store.map(
            "checks",
            [model.key(), [version(name) for name in LIBRARIES]],
            ["all"],
            run_checks,
            "Checking the model",
        )
        model.checked = not model.is_altered
    return model, store
