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
from mi_emotions.models.lens import with_eager_attention
from mi_emotions.models.model import LEAK, Model

SHORT = "Hi."
LONG = "After a long week of waiting, the letter about the job finally arrived this morning."
LONGEST_WINDOW = 1024
"""A sliding attention window of up to this many tokens is tested with a prompt that is longer than it."""
COPY_HEADROOM = 1.25
"""The memory that is needed to run a copy of the model on the CPU, as a multiple of its weights."""

CheckOutcome = tuple[bool, str]
"""Whether a check passed or was skipped, and a clause that says what it found."""


def _agree(model: Model, found: Float[Tensor, "... n"], expected: Float[Tensor, "... n"], what: str) -> CheckOutcome:
    """Check that two tensors are equal within the model's tolerance. `what` names the two of them."""
    error = relative_error(found, expected)
    limit = model.tolerance
    return error <= limit, f"{what} differ by {error:.1e} (limit {limit:g})"


def _finite(model: Model) -> CheckOutcome:
    """Check that the residual stream at every layer, and the log-probabilities, are finite."""
    maxima = [residuals.abs().max() for (residuals,) in model.cache(LONG).values()]
    maxima.append(model.score(LONG, LOG_PROBABILITIES).abs().max())
    largest = torch.stack(maxima).max()
    return bool(largest.isfinite()), f"the largest activation is {float(largest):.3g} in {model.dtype}"


def _logits(model: Model) -> CheckOutcome:
    """Check that TransformerLens gives the logits that the transformers model gives."""
    if model.network is None or model.is_altered:
        return True, "skipped: there is no plain model to compare with"
    ids = model.chat.prompt(LONG).ids
    with torch.no_grad():
        plain = with_eager_attention(model.network)(torch.tensor([ids], device=model.device)).logits[0, -1].float()
    hooked = HookedBackend(model.lens).score([[Branch(ids)]], LOG_PROBABILITIES)[0]
    return _agree(model, hooked, plain.log_softmax(-1), "hooked and plain logits")


def _padding(model: Model) -> CheckOutcome:
    """Check that a prompt's last token has the same activations beside a longer prompt as alone."""
    if model.is_altered:
        return True, "skipped: the model is hooked or steered"
    last_layer = model.n_layers - 1
    in_batch = model.cache([SHORT, LONG], [last_layer])[last_layer][0]
    alone = model.cache([SHORT], [last_layer])[last_layer][0]
    return _agree(model, in_batch[-1], alone[-1], "a prompt in a batch and alone")


def _packed_sweep(model: Model) -> CheckOutcome:
    """Check that the packed and the hooked backend agree on a patching sweep, and beyond any sliding window."""
    if model.packed is None or model.is_altered:
        reason = "it is hooked or steered" if model.is_altered else model.why_not_packed
        return True, f"skipped, because {reason}"
    clean, corrupted = (prompt.ids for prompt in model.prompts([LONG, SHORT]))
    window = max(filter(None, model.packed.windows), default=0)
    beyond_window: list[Branch] = []
    if 0 < window <= LONGEST_WINDOW:
        repeats = window // len(clean) + 2
        beyond_window.append(Branch(clean * repeats))
    sites = [HookSite(layer) for layer in (0, model.n_layers // 2, model.n_layers - 1)]

    scores = []
    for backend in (model.packed, HookedBackend(model.lens)):
        swept = patching.sweep(backend, [(clean, corrupted)], sites, LOG_PROBABILITIES, "last")
        unpatched = [backend.score([[branch]], LOG_PROBABILITIES) for branch in beyond_window]
        patched = swept.effects[0] + swept.corrupted
        scores.append(torch.cat([patched, *unpatched]))
    packed_scores, hooked_scores = scores
    return _agree(model, packed_scores, hooked_scores, "the packed sweep and the plain loop")


def _steering_site(model: Model) -> CheckOutcome:
    """Check that steering adds its vector at the hook point that is read, and to no prompt token but the last."""
    layer = model.n_layers // 2
    before = model.cache(SHORT, [layer])[layer][0]
    steering_vector = before[-1].roll(1)
    with model.steer(Direction.along("check", steering_vector, layer, model.id), 1):
        after = model.cache(SHORT, [layer])[layer][0]
    expected = torch.cat([before[:-1], before[-1:] + steering_vector])
    return _agree(model, after, expected, "the steered site and the read one plus the push")


def _decoding(model: Model) -> CheckOutcome:
    """Check that decoding with a KV cache gives the logits of running the whole prompt."""
    if model.is_altered:
        return True, "skipped: the model is hooked or steered"
    cached = model.backend
    hooked = HookedBackend(model.lens)
    long = tuple(model.chat.encode(LONG * 2))
    short = tuple(model.chat.encode(SHORT * 2))
    error = decoding_error(cached, hooked, long, short)
    return error <= model.tolerance, f"cached and whole runs differ by {error:.1e} (limit {model.tolerance:g})"


def _answer(model: Model) -> CheckOutcome:
    """Check that the answer begins right after the prompt: at most one of three replies opens with a control token."""
    first_tokens = model.score([SHORT, LONG, "Is it going to rain?"], lambda logits: logits.argmax(-1)).tolist()
    controls = [token for token in first_tokens if token in model.chat.controls]
    if model.is_altered or model.chat.style == "plain text" or len(controls) < 2:
        return True, "the model's likeliest first tokens are text, or it has no template"
    control = model.chat.tokenizer.decode(controls[:1])
    return (
        False,
        f"the likeliest first token of a reply is {control}, so the answer does not begin where it would be scored",
    )


def _device(model: Model) -> CheckOutcome:
    """Check an Apple GPU against the CPU. Some releases of torch compute wrongly on those GPUs, with no error."""
    if model.device.type != "mps" or model.network is None or model.is_altered:
        return True, "skipped: this is for Apple's GPUs"
    free_bytes = hardware.free_memory(torch.device("cpu"))
    weight_bytes = sum(weight.nbytes for weight in model.network.parameters())
    if free_bytes < COPY_HEADROOM * weight_bytes:
        return True, "skipped: a second copy of the weights would not fit in memory"

    # As the memo of `deepcopy`, this puts the copy on the CPU without a second one on the GPU.
    on_cpu: dict[int, Tensor] = {
        id(weight): torch.nn.Parameter(weight.detach().cpu(), requires_grad=False)
        for weight in model.network.parameters()
    }
    on_cpu |= {id(buffer): buffer.cpu() for buffer in model.network.buffers()}
    with torch.no_grad():
        cpu_network = copy.deepcopy(model.network, on_cpu)
        cpu_logits = cpu_network(torch.tensor([model.chat.prompt(LONG).ids])).logits[0, -1]
    on_device = model.score(LONG, LOG_PROBABILITIES)[0]
    return _agree(model, on_device, cpu_logits.float().log_softmax(-1), "this device and the CPU")


def full_recovery(model: Model) -> CheckOutcome:
    """Check that patching every position recovers the clean run. Only patching needs this, so `CHECKS` lacks it."""
    if model.is_altered or model.unrecovered <= 2 * model.tolerance:
        return True, "patching every position recovers the whole gap"
    return False, LEAK.format(model.unrecovered)


CHECKS: dict[str, Callable[[Model], CheckOutcome]] = {
    "finite": _finite,
    "logits": _logits,
    "padding": _padding,
    "packed sweep": _packed_sweep,
    "decoding": _decoding,
    "steering site": _steering_site,
    "answer": _answer,
    "device": _device,
}
