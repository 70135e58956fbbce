"""Teach the form critic to tell sound captions from edited ones."""

import random
from collections.abc import Iterator, Sequence

import torch
from torch.nn import functional as F
from tqdm.auto import tqdm

from vqar_reward.reward.model import VQARReward
from vqar_reward.runtime import fast_dtype
from vqar_reward.text.malformed import Editor
from vqar_reward.text.styles import Stylist

_BATCH = 64  # sound captions, each with one damaged twin
_BATCHES_AT_ONCE = 16  # are drawn together and sorted by length. More would save more padding, and mix less.


def fit_form(reward: VQARReward, captions: Sequence[str], steps: int, seed: int) -> None:
    """`captions` are normalised and taken to be sound."""
    critic = reward.form
    backbone = reward.backbone
    optimiser = torch.optim.AdamW(critic.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=max(steps, 20), pct_start=0.1)
    is_bfloat16 = fast_dtype(backbone.device) == torch.bfloat16
    batches = _batches(captions, reward.nouns(), random.Random(seed))
    for _ in tqdm(range(steps), desc="Training the form critic", delay=2):
        sound, damaged = next(batches)
        with torch.autocast(backbone.device.type, torch.bfloat16, enabled=is_bfloat16):
            logits = critic(backbone.form_tokens(sound + damaged), backbone.embed, dropout=0.2)
        good, bad = logits.chunk(2)
        # The last term asks that a damaged caption lose to its own twin, even where both look doubtful.
        loss = (F.softplus(-good) + F.softplus(bad) + F.softplus(bad - good)).mean()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
        optimiser.step()
        schedule.step()


def _batches(captions: Sequence[str], nouns: list[str], rng: random.Random) -> Iterator[tuple[list[str], list[str]]]:
    """Endless batches of similar length, to save padding."""
    editor = Editor(captions, rng)
    stylist = Stylist(captions, nouns, rng)
    while True:
        sound = [stylist.restyle(caption) for caption in rng.choices(captions, k=_BATCHES_AT_ONCE * _BATCH)]
        pairs = [(text, editor.damage(text)) for text in sound]
        pairs = [(text, damaged) for text, damaged in pairs if damaged not in (text, *stylist.terse_forms(text))]
        pairs.sort(key=lambda pair: max(map(len, pair)))
        batches = [pairs[start : start + _BATCH] for start in range(0, len(pairs), _BATCH)]
        for batch in rng.sample(batches, len(batches)):
            yield [text for text, _ in batch], [damaged for _, damaged in batch]
