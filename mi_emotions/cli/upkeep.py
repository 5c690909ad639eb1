"""The commands that work on what is already stored."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mi_emotions.cli.app import command
from mi_emotions.errors import InputError
from mi_emotions.framework.study import Study
from mi_emotions.models.aliases import full_name, short_name

if TYPE_CHECKING:
    from huggingface_hub import HFCacheInfo


@command()
def compare(
    folders: Annotated[
        list[Path] | None, typer.Argument(help="Models' result folders. Default: all under --out.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The root of the results, and of compare.html.")] = Path("results"),
) -> None:
    """Put several models' stored results on one page."""
    from mi_emotions.framework.comparison import write_comparison

    if not folders:
        folders = sorted({record.parent.parent for record in out.glob("*/*/result.json")})
    page = write_comparison(folders, out / "compare.html")
    print(f"Comparison: {page}")


@command("model", "out", "study")
def publish(
    study: Study,
    repo: Annotated[str, typer.Option(help="owner/name on the Hugging Face Hub.")],
    sae: Annotated[
        Path | None, typer.Option(help="The SAE's folder. Default: the one you trained, else saes/<model>.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the repository public.")] = False,
) -> None:
    """Upload an SAE to the Hugging Face Hub, privately unless asked otherwise."""
    from mi_emotions.framework.folders import folder_of
    from mi_emotions.sae.publishing import publish as upload

    trained = folder_of(study.out, study.model) / "sae"
    if sae:
        folder = sae
    elif trained.exists():
        folder = trained
    else:
        folder = Path("saes") / short_name(study.model)
    for site in upload(folder, repo, public):
        print(f"Uploaded {folder / site}. Load it with SAE.from_pretrained({repo!r}, {site!r}).")


@command()
def clean(
    model: Annotated[str | None, typer.Option(help="Only this model's cache, and its downloaded weights too.")] = None,
    out: Annotated[Path, typer.Option(help="The root of the results.")] = Path("results"),
    cache: Annotated[bool, typer.Option("--cache", help="Remove cached activations and checkpoints.")] = False,
    weights: Annotated[bool, typer.Option("--weights", help="Remove the downloaded weights of --model.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Show what caches and weights take up. Never removes results, stories or SAEs."""
    from rich.filesize import decimal

    from mi_emotions.store import cache_in_use

    if weights and not model:
        raise InputError("Name the model whose weights to remove, with --model.")

    caches = _cache_folders(out, model)
    for folder in caches:
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        print(f"{decimal(size):>10}  cache    {folder}")
    downloads = _downloads_of(model) if model else None
    repos = list(downloads.repos) if downloads else []
    for repo in repos:
        print(f"{decimal(repo.size_on_disk):>10}  weights  {repo.repo_id}")

    to_remove: list[str] = []
    if cache:
        to_remove += [str(folder) for folder in caches]
    if weights and repos:
        to_remove.append(f"the weights of {model}")
    if not to_remove:
        print("Nothing to remove." if cache or weights else "Nothing was removed: name --cache, or --weights.")
        return
    if not yes and not typer.confirm(f"Remove {', '.join(to_remove)}?"):
        return

    busy = [folder for folder in caches if cache_in_use(folder)]
    if busy:
        raise InputError(f"A run is using {busy[0].parent}, so nothing was removed. Try again when it has finished.")
    if cache:
        for folder in caches:
            shutil.rmtree(folder)
    if weights and downloads and repos:
        commits = [revision.commit_hash for revision in repos[0].revisions]
        downloads.delete_revisions(*commits).execute()
    print("Removed.")


def _cache_folders(out: Path, model: str | None) -> list[Path]:
    """Return the cache folder of one model's results, or those of all. Only a folder that is tagged as one counts."""
    from mi_emotions.framework.folders import folder_of

    markers = folder_of(out, model).glob("cache/CACHEDIR.TAG") if model else out.glob("*/cache/CACHEDIR.TAG")
    return [marker.parent for marker in sorted(markers)]


def _downloads_of(model: str) -> "HFCacheInfo | None":
    """Return the Hugging Face cache narrowed to this model's repository, or None if there is no such cache.

    It is narrowed because revisions are deleted by their commit, and another repository may have the same one.
    """
    from huggingface_hub import constants, scan_cache_dir

    if not Path(constants.HF_HUB_CACHE).is_dir():
        return None
    hub_cache = scan_cache_dir(constants.HF_HUB_CACHE)
    repos = [repo for repo in hub_cache.repos if repo.repo_type == "model" and repo.repo_id == full_name(model)]
    return replace(hub_cache, repos=frozenset(repos))
