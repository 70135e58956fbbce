"""The head that learns from ratings: bilinear fusion, attention to object labels, and a small prediction layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqar_reward.reward.alignment import Evidence, attend
from vqar_reward.reward.config import TERMS, VQARConfig
from vqar_reward.runtime import to_device

# The terms that get a learned bilinear correction, in the order in which `Head.forward` pairs the vectors.
_LEARNED_TERMS = [TERMS.index(name) for name in ("photo_caption", "labels_photo", "labels_caption")]


class Head(nn.Module):
    """Gives the logit that a caption is about a photo.

    Each bilinear form is the backbone's own alignment plus a learned correction of low rank, and the hidden layer
    corrects a weighted sum of the terms. Full-rank forms memorise the rated captions.
    """

    term_mean: Tensor
    term_scale: Tensor  # zero for a term that is switched off

    def __init__(self, config: VQARConfig) -> None:
        super().__init__()
        self._bilinear = config.bilinear
        self._attention = config.attention
        self._sharpness = config.word_sharpness
        self.photo = nn.Linear(config.width, config.rank)
        self.caption = nn.Linear(config.width, config.rank)
        self.label = nn.Linear(config.width, config.rank)
        self.forms = nn.Parameter(torch.zeros(len(_LEARNED_TERMS), config.rank, config.rank))
        self.query = nn.Linear(config.rank, config.rank, bias=False)
        self.hidden = nn.Linear(len(TERMS) + config.rank, config.hidden_size)
        self.output = nn.Linear(config.hidden_size, 1, bias=False)
        self.direct = nn.Linear(len(TERMS), 1)
        self.register_buffer("term_mean", torch.zeros(len(TERMS)))
        self.register_buffer("term_scale", torch.ones(len(TERMS)))

    def forward(self, evidence: Evidence, word_vectors: Tensor, dropout: float = 0.0) -> Tensor:
        """Dropout is an argument and not a mode, so that a stray `train()` cannot make scores random."""

        def drop(values: Tensor) -> Tensor:
            return F.dropout(values, dropout, training=dropout > 0)

        gain = word_vectors.shape[1] ** 0.5  # Unit vectors have tiny components.
        photo = drop(self.photo(gain * evidence.photos))
        caption = drop(F.leaky_relu(self.caption(gain * evidence.captions)))
        labels = F.embedding(evidence.labels, self.label(gain * word_vectors))
        mean_label = drop((evidence.label_weights[..., None] * labels).sum(1))

        terms = (evidence.terms - self.term_mean) * self.term_scale
        if self._bilinear:
            left = torch.stack([photo, mean_label, mean_label])
            right = torch.stack([caption, photo, caption])
            corrections = torch.einsum("fpi,fij,fpj->pf", left, self.forms, right)
            terms = terms.index_add(1, to_device(_LEARNED_TERMS, terms.device), corrections)

        attended = torch.zeros_like(mean_label)
        if self._attention:
            learned = torch.einsum("plr,pr->pl", labels, self.query(caption))
            attention = attend(self._sharpness * evidence.label_matches + learned, evidence.label_weights)
            attended = (attention[..., None] * labels).sum(1)

        hidden = drop(F.leaky_relu(self.hidden(torch.cat([terms, drop(attended)], dim=1))))
        return (self.direct(terms) + self.output(hidden))[:, 0]
