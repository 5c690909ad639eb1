"""What differs between a transformers model, a `TransformerBridge` and a `HookedTransformer`."""

import copy
from itertools import chain
from typing import Any

from accelerate import init_empty_weights
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.model_bridge.sources import build_bridge_from_module

from mi_emotions.models import private


def sharing_weights(network: Any) -> Any:
    """A copy that can be changed freely and takes no memory of its own."""
    same = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    return copy.deepcopy(network, same).eval()


def bridge(network: Any, name: str) -> Any:
    """Compatibility mode stays off: it centres the weights, and directions would no longer fit the plain model."""
    own = sharing_weights(network)
    own.set_attn_implementation("eager")
    return build_bridge_from_module(own, type(own).__name__, hf_config=own.config, model_name=name)


def unbridged(lens: Any) -> Any | None:
    """The transformers model inside a user's bridge, rebuilt on the same weights, if they are still its own."""
    inner = getattr(lens, "original_model", None)
    if inner is None or getattr(lens, "compatibility_mode", False):
        return None
    with init_empty_weights(include_buffers=False):
        network = type(inner)(copy.deepcopy(inner.config))
    named = chain(inner.named_parameters(remove_duplicate=False), inner.named_buffers(remove_duplicate=False))
    tensors = {name.replace("._original_component", ""): tensor for name, tensor in named}
    for name, _ in [*network.named_parameters(remove_duplicate=False), *network.named_buffers()]:
        if name not in tensors:
            return None
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, tensors[name])
    return network.eval()


def user_hooks(module: nn.Module) -> list[Any]:
    """The hooks that a user has put on this model. The libraries' hooks and ours do not count."""
    hooks = []
    for part in module.modules():
        hooks += getattr(part, "fwd_hooks", None) or []
        for hook in private.forward_hooks(part):
            if not getattr(hook, "__module__", "").startswith(("transformers.", "transformer_lens.", "mi_emotions.")):
                hooks.append(hook)
    return hooks


def stop_ids(lens: Any, tokenizer: Any) -> frozenset[int]:
    """The generation config's stop ids and the tokenizer's. A `HookedTransformer` has no such config, so the
    token that its template puts at the end of a reply counts too."""
    config = getattr(getattr(lens, "original_model", None), "generation_config", None)
    listed = getattr(config, "eos_token_id", None)
    stops = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("b<")[2]
        stops |= {
            i
            for i, token in tokenizer.added_tokens_decoder.items()
            if token.special and f"<{ending}".startswith(token.content)
        }
    return frozenset(stops - {None})


def unembedding(lens: Any) -> Float[Tensor, "vocab d_model"]:
    """Without the final norm's gain, which is `final_gain`."""
    inner = getattr(lens, "original_model", None)
    return (lens.W_U.T if inner is None else inner.get_output_embeddings().weight).detach()


def final_gain(lens: Any) -> Float[Tensor, " d_model"]:
    """What the final norm multiplies each dimension by, measured, since Gemma stores the gain less one."""
    like = next(lens.ln_final.parameters(), unembedding(lens))
    probe = like.new_ones(1, 1, lens.cfg.d_model)
    probe[..., ::2] = -1
    up, down = (lens.ln_final(x).detach().float().cpu() for x in (probe, -probe))
    return ((up - down) / (2 * probe.float().cpu())).flatten()
