"""What a later start keeps from the first, and what it checks again."""

import hashlib
import logging
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vqar_reward import web
from vqar_reward.data.images import Photo
from vqar_reward.data.store import Store, Study
from vqar_reward.errors import InputError

logger = logging.getLogger(__name__)

_HASH_ROUNDS = 100_000  # They slow down guessing a token from its stored hash. A change would void the stored ones.
_SHOWN_FAULTS = 5


def next_study(store: Store, token: str | None, is_new_token: bool, **asked: Any) -> Study:
    """The stored study, with those of its fields that are `asked` for. Nothing is written."""
    before = store.study()
    study = before._replace(**{name: value for name, value in asked.items() if value is not None})
    if study.task != before.task and not store.is_new:
        raise InputError(f"{store.path} holds the task `{before.task}`. Name another --output for `{study.task}`.")
    if before.needs_token and token is None:
        raise InputError(f"{store.path} was served with a token. Pass --token, or set VQAR_REWARD_TOKEN.")
    web.check_access(study.host, token)
    if token is None:
        return study
    salt = before.token_hash.partition(":")[0] or secrets.token_hex(16)
    digest = hashlib.pbkdf2_hmac("sha256", token.encode(errors="replace"), salt.encode(), _HASH_ROUNDS)
    token_hash = f"{salt}:{digest.hex()}"
    if before.token_hash not in ("", token_hash) and not is_new_token:
        raise InputError(
            f"{store.path} was served with another token, which raters' links hold. Pass that one, or add "
            "--new-token and send them the new link."
        )
    return study._replace(needs_token=True, token_hash=token_hash)


def check_photos(photos: Sequence[Path]) -> None:
    """A study goes on without some of its photos, since one may have been withdrawn on purpose."""
    faults = []
    for photo in tqdm(photos, desc="Checking the study's photos", delay=2):
        try:
            Photo(photo).open()
        except InputError as error:
            faults.append(str(error))
    if faults and len(faults) == len(photos):
        raise InputError(f"None of the study's photos can be read. Move the votes and the photos together. {faults[0]}")
    if faults:
        logger.warning(
            "Warning: raters can only skip %d of the study's %d photos. %s",
            len(faults),
            len(photos),
            " ".join(faults[:_SHOWN_FAULTS]),
        )
