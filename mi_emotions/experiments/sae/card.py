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


def model_card(record: Record, numbers: "SaeNumbers") -> str:
    settings, site = record.settings, HookSite(numbers.layer).hook_name
    stories = settings["stories"] if isinstance(settings["stories"], str) else None
    sources = [
        {
            "bundled": "the model-written stories that ship with mi-emotions",
            "wide": "the wide set of model-written stories that ships with mi-emotions",
            "generated": "stories that the model wrote",
            None: "the trainer's own stories",
        }[stories]
    ]
    if settings["sae"]["extra_stories"]:
        sources.append(f"{settings['sae']['extra_stories']:,} more stories that the model wrote on the training topics")
    if settings["sae"]["extra_text"]:
        sources.append("a file of further text")
    rows = "\n".join(
        f"| {title} | {getattr(numbers.sae, name):.1%} | {getattr(numbers.pca, name):.1%} |"
        for name, title in MEASURES.items()
    )
    norm = (
        f", once {numbers.rescaled_dimensions} outsized dimensions are scaled down"
        if numbers.rescaled_dimensions
        else ""
    )
    return f"""---
library_name: saelens
---

# Top-k SAE for {record.model.name}

It reads `{site}` (`hidden_states[{numbers.layer}]`) of revision `{record.model.revision}`, and has
{numbers.width:,} latents, {numbers.k} of them active a token. Decoder rows have unit length{norm}.
Centring is folded into the weights, so it takes the raw activations of the plain model. It never saw a prompt's
first token or template tokens.

```python
from sae_lens import SAE

sae = SAE.load_from_disk("{site}")  # or SAE.from_pretrained("<owner>/<name>", "{site}")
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


def _command(record: Record) -> str:
    settings, defaults = record.settings, SaeSettings().model_dump()
    changed = {key: value for key, value in settings["sae"].items() if value != defaults[key]}
    plain = settings["stories"] == "bundled" and not settings["emotions"] and "rescale_outliers" not in changed
    if not plain or settings.get("generated") not in (None, GeneratedSettings().model_dump()):
        return "mi-emotions rerun result.json  # the file that was written beside this SAE"
    options = {"model": record.model.name, "dtype": record.dtype, "seed": settings["seed"], **changed}
    words = (word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", str(value)))
    return shlex.join(["mi-emotions", "sae", *words])
