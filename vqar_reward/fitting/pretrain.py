"""What a reward learns from captioned photos, before it sees any rating."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from vqar_reward.reward.alignment import CAPTION_AXES, Alignment, centred
from vqar_reward.stats.logistic import fit_logistic
from vqar_reward.text.words import content_words

_STEPS = 100  # Few, since the backbone has aligned photos and captions already.
_BATCH = 256  # photos in a step. Each one's caption is a negative for all the others.
_LEARNING_RATE = 1e-3
_DECAY = 50.0  # It pulls the form back toward the identity, which is the backbone's own alignment.


@torch.no_grad()
def describe(alignment: Alignment, photos: Tensor, captions: Tensor, words: Tensor) -> None:
    """Record where the vectors of photos, captions and vocabulary words lie."""
    alignment.photo_mean.copy_(photos.mean(0))
    alignment.caption_mean.copy_(captions.mean(0))
    alignment.word_mean.copy_(words.mean(0))
    alignment.word_vectors.copy_(centred(words, alignment.word_mean))
    variances, axes = torch.linalg.eigh(captions.T.cov())
    count = min(CAPTION_AXES, len(variances), len(captions) - 1)
    scaled_axes = (axes / variances.clamp(min=1e-8).sqrt()).T.flip(0)  # `eigh` gives the widest axis last.
    alignment.caption_axes.zero_()
    alignment.caption_axes[:count] = scaled_axes[:count]


def contrastive_loss(photos: Tensor, captions: Tensor, temperature: float) -> Tensor:
    """InfoNCE: each photo must pick its own caption from the batch."""
    return F.cross_entropy(photos @ captions.T / temperature, torch.arange(len(photos), device=photos.device))


def pretrain(alignment: Alignment, photos: Tensor, captions: Tensor, owners: Tensor, temperature: float) -> None:
    """Fit the photo-caption bilinear form. `owners` holds each caption's row in `photos`, in ascending order.

    The form is the identity plus a change that weight decay pulls back to zero.
    """
    photos = centred(photos, alignment.photo_mean)
    captions = centred(captions, alignment.caption_mean)
    counts = owners.bincount()
    first_captions = counts.cumsum(0) - counts
    change = torch.zeros_like(alignment.photo_to_caption, requires_grad=True)
    optimiser = torch.optim.AdamW([change], _LEARNING_RATE, weight_decay=_DECAY)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, _STEPS)
    for _ in range(_STEPS):
        rows = torch.randperm(len(photos))[:_BATCH]
        drawn = first_captions[rows] + (torch.rand(len(rows)) * counts[rows]).long()
        optimiser.zero_grad()
        mapped = F.normalize(photos[rows] + photos[rows] @ change, dim=-1)
        contrastive_loss(mapped, captions[drawn], temperature).backward()
        optimiser.step()
        schedule.step()
    alignment.photo_to_caption.copy_(change.detach())
    alignment.photo_to_caption.diagonal().add_(1.0)


@torch.no_grad()
def fit_word_support(
    alignment: Alignment, vocabulary: Sequence[str], photos: Tensor, texts: Sequence[str], owners: Tensor
) -> None:
    """Tell a word's similarity to the photo that it was written for from its similarity to a random one."""
    word_indices = {word: index for index, word in enumerate(vocabulary)}
    uses = []
    for row, text in zip(owners.tolist(), texts, strict=True):
        uses += [(row, word_indices[word]) for word in content_words(text) if word in word_indices]
    rows, words = torch.tensor(uses).T
    similarities = centred(photos, alignment.photo_mean) @ alignment.word_vectors.T
    to_own_photo = similarities[rows, words]
    to_random_photo = similarities[torch.randint(len(photos), rows.shape), words]
    features = torch.cat([to_own_photo, to_random_photo])[:, None]
    targets = torch.cat([torch.ones_like(to_own_photo), torch.zeros_like(to_random_photo)])
    slope, intercept = fit_logistic(features, targets)
    alignment.word_support.copy_(torch.tensor([slope.item(), intercept]))
