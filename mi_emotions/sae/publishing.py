"""Upload an SAE folder to the Hugging Face Hub, in the layout that `SAE.from_pretrained` reads."""

import json
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token

from mi_emotions.errors import InputError, first_line
from mi_emotions.models.aliases import public_name
from mi_emotions.models.model_id import ModelId


def publish(folder: Path, repo: str, public: bool = False) -> list[str]:
    """Send the SAE and its card, and nothing else in the folder. Returns the SAEs' ids within the repository."""
    sites = sorted(
        path.parent for path in folder.glob("*/sae_weights.safetensors") if path.with_name("cfg.json").exists()
    )
    if not sites:
        raise InputError(f"{folder} holds no SAE. Train one with `mi-emotions sae`, or name its folder with --sae.")
    if repo.count("/") != 1:
        raise InputError(f"The repository must be given as owner/name, not {repo!r}.")
    if get_token() is None:
        raise InputError("Publishing needs a Hugging Face token that can write: run `hf auth login`.")
    paths = [
        *folder.glob("README.md"),
        *(site / name for site in sites for name in ("cfg.json", "sae_weights.safetensors")),
    ]
    api = HfApi()
    try:
        api.create_repo(repo, private=not public, exist_ok=True)
        if not public and not api.repo_info(repo).private:
            raise InputError(f"{repo} exists and is public. Pass --public to upload there, or choose another name.")
        files = [CommitOperationAdd(path.relative_to(folder).as_posix(), _without_paths(path, sites)) for path in paths]
        api.create_commit(repo, files, commit_message="Add a top-k SAE")
    except InputError:
        raise
    except Exception as error:  # the hub's client raises its transport's errors, which differ between its releases
        raise InputError(f"Cannot publish to {repo}: {first_line(error)}") from error
    return [site.name for site in sites]


def _without_paths(file: Path, sites: list[Path]) -> Path | bytes:
    """An SAE of format 1, or from elsewhere, may name its model by a folder's path, in its config and its card."""
    if file.suffix == ".safetensors":
        return file
    text = file.read_text("utf-8")
    for site in sites:
        metadata = json.loads((site / "cfg.json").read_bytes()).get("metadata") or {}
        owner, name = metadata.get("mi_emotions", {}).get("model"), metadata.get("model_name") or ""
        public = ModelId.from_stored(owner).name if owner else public_name(name)
        text = text.replace(json.dumps(name)[1:-1], json.dumps(public)[1:-1]).replace(name, public)
    return text.encode()
