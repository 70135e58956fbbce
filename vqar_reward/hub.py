"""Folders to and from the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download


def upload(
    folder: str, repo_id: str, *, private: bool | None, token: str | None, revision: str | None, **options: Any
) -> Any:
    """Upload all of `folder`, after making the repository and the branch `revision` where they are missing."""
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision and not revision.startswith("refs/pr/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    options.setdefault("ignore_patterns", "*.vqar")  # The records of outputs are about this disk.
    return api.upload_folder(repo_id=repo_id, folder_path=folder, revision=revision, **options)


def local_folder(name: str, inside: Path, **options: Any) -> Path:
    """The folder `inside` a local folder or a repository, of which nothing else is downloaded."""
    root = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=f"{inside.as_posix()}/*", **options)
    return Path(root, inside).absolute()
