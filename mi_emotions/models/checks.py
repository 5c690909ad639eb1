"""Each thing that the experiments take for granted, as a test on the user's own weights."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.models import patching
from mi_emotions.models.agreement import LOG_PROBABILITIES, relative_error, tolerance
from mi_emotions.models.backend import Branch
from mi_emotions.models.directions import Direction
from mi_emotions.models.model import Model
from mi_emotions.models.plain import Plain

SHORT, LONG = "Hi.", "After a long week of waiting, the letter about the job finally arrived this morning."
LONGEST_WINDOW = 1024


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
    layers, scores = [0, model.n_layers // 2, model.n_layers - 1], []
    for backend in (model.fast, Plain(model.lens)):
        swept = patching.sweep(backend, [(clean, corrupted)], layers, LOG_PROBABILITIES, "last")
        unpatched = [backend.score([group], LOG_PROBABILITIES) for group in beyond_window]
        scores.append(torch.cat([swept.effects[0] + swept.corrupted, *unpatched]))
    return _agree(model, scores[0], scores[1], "the packed sweep and the plain loop")


def _steering_site(model: Model) -> tuple[bool, str]:
    layer = model.n_layers // 2
    before = model.cache(SHORT, [layer])[layer][0]
    push = before[-1].roll(1)
    with model.steer(Direction.along("check", push, layer, model.id), 1):
        after = model.cache(SHORT, [layer])[layer][0]
    expected = torch.cat([before[:-1], before[-1:] + push])
    return _agree(model, after, expected, "the steered site and the read one plus the push")


CHECKS: dict[str, Callable[[Model], tuple[bool, str]]] = {
    "finite": _finite,
    "logits": _logits,
    "padding": _padding,
    "packed sweep": _packed_sweep,
    "steering site": _steering_site,
}
