"""The model card that goes with a trained SAE: its data, its quality and the command that rebuilds it."""

import shlex
from typing import TYPE_CHECKING

from mi_emotions.experiments.sae import SaeSettings
from mi_emotions.framework.records import Record
from mi_emotions.framework.study import GeneratedSettings
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.sae.quality import MEASURES

if TYPE_CHECKING:
    from mi_emotions.experiments.sae.result import SaeNumbers

STORY_SOURCES = {
    "bundled": "the model-written stories that ship with mi-emotions",
    "wide": "the wide set of model-written stories that ships with mi-emotions",
    "generated": "stories that the model wrote",
}
"""What the card calls each named set of stories."""


def model_card(record: Record, numbers: "SaeNumbers") -> str:
    """Return the Markdown of the SAE's README.md."""
    hook_name = HookSite(numbers.layer).hook_name
    sources = _text_sources(record)
    rows = "\n".join(
        f"| {title} | {getattr(numbers.sae, name):.1%} | {getattr(numbers.pca, name):.1%} |"
        for name, title in MEASURES.items()
    )
    rescaling = ""
    if numbers.rescaled_dimensions:
        rescaling = f", once {numbers.rescaled_dimensions} outsized dimensions are scaled down"
    return f"""---
library_name: saelens
---

# Top-k SAE for {record.model.name}

It reads `{hook_name}` (`hidden_states[{numbers.layer}]`) of revision `{record.model.revision}`, and has
{numbers.width:,} latents, {numbers.k} of them active a token. Decoder rows have unit length{rescaling}.
Centring is folded into the weights, so it takes the raw activations of the plain model. It never saw a prompt's
first token or template tokens.

```python
from sae_lens import SAE

sae = SAE.load_from_disk("{hook_name}")  # or SAE.from_pretrained("<owner>/<name>", "{hook_name}")
```

## Data

{numbers.train_tokens:,} tokens, each text in a user's turn: {" and ".join(sources)}.
Epoch {numbers.best_epoch} had the best loss on validation topics, and is the one kept.

## Quality

On {numbers.test_tokens:,} tokens of test stories, with 95% intervals. {" ".join(record.notes)}

| | This SAE | PCA, {numbers.pca_components} components |
|---|---|---|
{rows}
| Latents that never fire there | {numbers.dead:.1%} | |

## Rebuild

```sh
{_command(record)}
```
"""


def _text_sources(record: Record) -> list[str]:
    """Return a phrase for each kind of text that the SAE was trained on."""
    stories = record.settings["stories"]
    sae_settings = record.settings["sae"]
    sources = [STORY_SOURCES[stories] if isinstance(stories, str) else "the trainer's own stories"]
    if sae_settings["extra_stories"]:
        sources.append(f"{sae_settings['extra_stories']:,} more stories that the model wrote on the training topics")
    if sae_settings["extra_text"]:
        sources.append("a file of further text")
    return sources


def _command(record: Record) -> str:
    """Return the command that trains this SAE again: `sae` if its options can say every setting, or else `rerun`."""
    settings = record.settings
    defaults = SaeSettings().model_dump()
    changed = {key: value for key, value in settings["sae"].items() if value != defaults[key]}
    options_suffice = (
        settings["stories"] == "bundled"
        and not settings["emotions"]
        and "rescale_outliers" not in changed
        and settings.get("generated") in (None, GeneratedSettings().model_dump())
    )
    if not options_suffice:
        return "mi-emotions rerun result.json  # the file that was written beside this SAE"

    options = {"model": record.model.name, "dtype": record.dtype, "seed": settings["seed"], **changed}
    words = ["mi-emotions", "sae"]
    for key, value in options.items():
        words += [f"--{key.replace('_', '-')}", str(value)]
    return shlex.join(words)
