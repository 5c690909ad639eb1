"""Upload an SAE folder to the Hugging Face Hub, in the layout that `SAE.from_pretrained` reads."""

import json
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token

from mi_emotions.errors import InputError, first_line
from mi_emotions.models.aliases import public_name
from mi_emotions.models.model_id import ModelId


def publish(folder: Path, repo: str, public: bool = False) -> list[str]:
    """Upload the SAE and its card, and nothing else in the folder. Return the SAEs' ids within the repository."""
    weight_files = folder.glob("*/sae_weights.safetensors")
    sites = sorted(file.parent for file in weight_files if file.with_name("cfg.json").exists())
    if not sites:
        raise InputError(f"{folder} holds no SAE. Train one with `mi-emotions sae`, or name its folder with --sae.")
    if repo.count("/") != 1:
        raise InputError(f"The repository must be given as owner/name, not {repo!r}.")
    if get_token() is None:
        raise InputError("Publishing needs a Hugging Face token that can write: run `hf auth login`.")

    paths = list(folder.glob("README.md"))
    for site in sites:
        paths += [site / "cfg.json", site / "sae_weights.safetensors"]

    api = HfApi()
    try:
        api.create_repo(repo, private=not public, exist_ok=True)
        if not public and not api.repo_info(repo).private:
            raise InputError(f"{repo} exists and is public. Pass --public to upload there, or choose another name.")
        additions = [
            CommitOperationAdd(path.relative_to(folder).as_posix(), _without_paths(path, sites)) for path in paths
        ]
        api.create_commit(repo, additions, commit_message="Add a top-k SAE")
    except InputError:
        raise
    except Exception as error:  # the hub's client raises its transport's errors, which differ between its releases
        raise InputError(f"Cannot publish to {repo}: {first_line(error)}") from error
    return [site.name for site in sites]


def _without_paths(file: Path, sites: list[Path]) -> Path | bytes:
    """Return what to upload for a file: the weights as they are, and any other with the model's public name.

    An SAE of format 1, or from elsewhere, may name its model by a folder's path, in its config and card. `sites` are
    the SAEs' own folders, one for each hook.
    """
    if file.suffix == ".safetensors":
        return file
    text = file.read_text("utf-8")
    for site in sites:
        config = json.loads((site / "cfg.json").read_bytes())
        metadata = config.get("metadata") or {}
        owner = metadata.get("mi_emotions", {}).get("model")
        stored_name = metadata.get("model_name") or ""
        safe_name = ModelId.from_stored(owner).name if owner else public_name(stored_name)
        text = text.replace(_json_escaped(stored_name), _json_escaped(safe_name))
        text = text.replace(stored_name, safe_name)
    return text.encode()


def _json_escaped(text: str) -> str:
    """Return a text as JSON writes it, without the quotation marks."""
    return json.dumps(text)[1:-1]
