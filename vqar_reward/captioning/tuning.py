"""What a captioner was tuned on. A run saves this with it, so that a comparison can be fair."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers.utils import has_file

from vqar_reward.captioning.reward_parts import UNKNOWN, reward_parts
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, loading
from vqar_reward.files import holds

FILE_NAME = "vqar_tuning.json"
FORMAT_VERSION = 1
# The columns that carry it into a table of captions, and so through every copy and conversion of that table.
TUNED_ON = "tuned_on"
SEEN_IN_TRAINING = "seen_in_training"

_OUR_CARD = re.compile(r"^tags:.*\bvqar\b", re.MULTILINE)
_INSIDE_A_RUN = re.compile(r"best|checkpoint-\d+")


@dataclass(frozen=True)
class Tuning:
    """The rewards and photos are those of every run that led to the captioner. The settings are the last run's."""

    rewards: tuple[str, ...] = ()  # their descriptions, for people to read
    reward_parts: frozenset[str] = frozenset()
    photos: frozenset[str] = frozenset()  # content hashes
    has_all_photos: bool = True
    prompt: str | None = None
    max_new_tokens: int | None = None
    image_splitting: bool = False

    def after(self, earlier: "Tuning | None") -> "Tuning":
        """With all that a run before it was tuned on."""
        if earlier is None:
            return self
        return replace(
            self,
            rewards=tuple(dict.fromkeys(earlier.rewards + self.rewards)),
            reward_parts=earlier.reward_parts | self.reward_parts,
            photos=earlier.photos | self.photos,
            has_all_photos=earlier.has_all_photos and self.has_all_photos,
        )

    def cells(self, photo: Photo) -> dict[str, str]:
        """For the row that holds its caption of `photo`."""
        if_unlisted = "no" if self.has_all_photos else UNKNOWN
        seen = "yes" if photo.key in self.photos else if_unlisted
        return {TUNED_ON: " ".join(sorted(self.reward_parts)), SEEN_IN_TRAINING: seen}

    def save(self, folder: Path) -> None:
        lists = {"reward_parts": sorted(self.reward_parts), "photos": sorted(self.photos)}
        (folder / FILE_NAME).write_text(json.dumps({"format_version": FORMAT_VERSION} | vars(self) | lists))


def tuning_of(captioner: str, revision: str | None = None) -> Tuning | None:
    """From its folder or its Hub repository. None if no trainer of this project has tuned it."""
    if recorded := recorded_tuning(captioner, revision):
        return recorded
    base = None
    if adapter_config := _text_of(captioner, "adapter_config.json", revision):
        with loading("adapter", captioner):
            adapter = json.loads(adapter_config)
            base = tuning_of(adapter["base_model_name_or_path"], adapter.get("revision"))
    unrecorded = _without_record(captioner, revision)
    return unrecorded.after(base) if unrecorded else base


def recorded_tuning(captioner: str, revision: str | None = None) -> Tuning | None:
    text = _text_of(captioner, FILE_NAME, revision)
    if not text:
        return None
    try:
        saved = json.loads(text)
        if saved["format_version"] <= FORMAT_VERSION:
            return Tuning(
                tuple(saved["rewards"]),
                frozenset(saved["reward_parts"]),
                frozenset(saved["photos"]),
                saved["has_all_photos"],
                saved["prompt"],
                saved["max_new_tokens"],
                saved["image_splitting"],
            )
    except (ValueError, KeyError, TypeError):
        raise InputError(f"The {FILE_NAME} of {captioner} is damaged. Copy it again from the run.") from None
    raise InputError(f"A later release wrote the {FILE_NAME} of {captioner}. Upgrade vqar-reward to read it.")


def _without_record(captioner: str, revision: str | None) -> Tuning | None:
    """The little that is known after a run of an earlier release, or a trainer in the user's own script."""
    folder = Path(captioner).resolve()
    card = _text_of(captioner, "README.md", revision)
    if not _OUR_CARD.search(card) and folder.is_dir() and _INSIDE_A_RUN.fullmatch(folder.name):
        card = _text_of(str(folder.parent), "README.md", None)
    if not _OUR_CARD.search(card):
        has_prompt = '"caption_prompt"' in _text_of(captioner, "tokenizer_config.json", revision)
        is_ours = has_prompt or holds(folder / "training_args.bin", "vqar_trainers")
        return Tuning(reward_parts=frozenset([UNKNOWN]), has_all_photos=False) if is_ours else None

    rewards = tuple(re.findall(r" on this reward: (.+)\.", card))
    parts = {part for description in rewards for part in reward_parts(description)}
    if "tuned with SFT" not in card:
        parts.add(UNKNOWN)  # A card cuts local names short, and says nothing of the runs before its own.
    limit = re.search(r"max_new_tokens=(\d+)", card)
    return Tuning(rewards, frozenset(parts), has_all_photos=False, max_new_tokens=int(limit[1]) if limit else None)


def _text_of(captioner: str, file_name: str, revision: str | None) -> str:
    """Empty if it has no such file."""
    # A repository that was renamed answers as if it had every file.
    with loading("captioner", captioner), suppress(EntryNotFoundError):
        if has_file(captioner, file_name, revision):
            path = Path(captioner, file_name)
            if not path.is_file():
                path = Path(hf_hub_download(captioner, file_name, revision=revision))
            return path.read_text(encoding="utf-8", errors="replace")
    return ""
