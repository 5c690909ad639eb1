"""Each thing that the experiments take for granted, as a test on the user's own weights."""

import copy
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.models import hardware, patching
from mi_emotions.models.agreement import LOG_PROBABILITIES, decoding_error, relative_error
from mi_emotions.models.backend import Branch
from mi_emotions.models.directions import Direction
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.hooked_backend import HookedBackend
from mi_emotions.models.model import LEAK, Model

SHORT, LONG = "Hi.", "After a long week of waiting, the letter about the job finally arrived this morning."
LONGEST_WINDOW = 1024


def _agree(
    model: Model, found: Float[Tensor, "... n"], expected: Float[Tensor, "... n"], what: str
) -> tuple[bool, str]:
    error, limit = relative_error(found, expected), model.tolerance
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
    hooked = HookedBackend(model.lens).score([[Branch(ids)]], LOG_PROBABILITIES)[0]
    return _agree(model, hooked, plain.log_softmax(-1), "hooked and plain logits")


def _padding(model: Model) -> tuple[bool, str]:
    if model.is_altered:
        return True, "skipped: the model is hooked or steered"
    last = model.n_layers - 1
    together, alone = (model.cache(texts, [last])[last][0] for texts in ([SHORT, LONG], [SHORT]))
    return _agree(model, together[-1], alone[-1], "a prompt in a batch and alone")


def _packed_sweep(model: Model) -> tuple[bool, str]:
    if model.packed is None or model.is_altered:
        return True, f"skipped, because {'it is hooked or steered' if model.is_altered else model.why_not_packed}"
    clean, corrupted = (prompt.ids for prompt in model.prompts([LONG, SHORT]))
    window = max(filter(None, model.packed.windows), default=0)
    beyond_window = [[Branch(clean * (window // len(clean)) + clean * 2)]] if 0 < window <= LONGEST_WINDOW else []
    layers, scores = [HookSite(layer) for layer in (0, model.n_layers // 2, model.n_layers - 1)], []
    for backend in (model.packed, HookedBackend(model.lens)):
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


def _decoding(model: Model) -> tuple[bool, str]:
    if model.is_altered:
        return True, "skipped: the model is hooked or steered"
    error = decoding_error(
        model.backend, HookedBackend(model.lens), *(tuple(model.chat.encode(text * 2)) for text in (LONG, SHORT))
    )
    return error <= model.tolerance, f"cached and whole runs differ by {error:.1e} (limit {model.tolerance:g})"


def _answer(model: Model) -> tuple[bool, str]:
    firsts = model.score([SHORT, LONG, "Is it going to rain?"], lambda logits: logits.argmax(-1)).tolist()
    controls = [token for token in firsts if token in model.chat.controls]
    if model.is_altered or model.chat.style == "plain text" or len(controls) < 2:
        return True, "the model's likeliest first tokens are text, or it has no template"
    first = model.chat.tokenizer.decode(controls[:1])
    return (
        False,
        f"the likeliest first token of a reply is {first}, so the answer does not begin where it would be scored",
    )


def _device(model: Model) -> tuple[bool, str]:
    """Some releases of torch compute wrongly on Apple's GPUs, with no error."""
    if model.device.type != "mps" or model.network is None or model.is_altered:
        return True, "skipped: this is for Apple's GPUs"
    if hardware.free_memory(torch.device("cpu")) < 1.25 * sum(weight.nbytes for weight in model.network.parameters()):
        return True, "skipped: a second copy of the weights would not fit in memory"
    here: dict[int, Tensor] = {
        id(weight): torch.nn.Parameter(weight.detach().cpu(), False) for weight in model.network.parameters()
    }
    here |= {id(buffer): buffer.cpu() for buffer in model.network.buffers()}
    with torch.no_grad():
        expected = copy.deepcopy(model.network, here)(torch.tensor([model.chat.prompt(LONG).ids])).logits[0, -1]
    return _agree(
        model, model.score(LONG, LOG_PROBABILITIES)[0], expected.float().log_softmax(-1), "this device and the CPU"
    )


def full_recovery(model: Model) -> tuple[bool, str]:
    """Only patching needs this."""
    if model.is_altered or model.unrecovered <= 2 * model.tolerance:
        return True, "patching every position recovers the whole gap"
    return False, LEAK.format(model.unrecovered)


CHECKS: dict[str, Callable[[Model], tuple[bool, str]]] = {
    "finite": _finite,
    "logits": _logits,
    "padding": _padding,
    "packed sweep": _packed_sweep,
    "decoding": _decoding,
    "steering site": _steering_site,
    "answer": _answer,
    "device": _device,
}
