"""Is a text about this photo? The backbone's vectors, compared by the alignment, and weighed by each head."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from vqar_reward.claims.splitting import claim_texts, split_claims
from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import flattened
from vqar_reward.frozen.backbone import Backbone, windows
from vqar_reward.reward.alignment import Alignment
from vqar_reward.reward.config import VQARConfig
from vqar_reward.runtime import to_device
from vqar_reward.text.language import ENGLISH, language_of
from vqar_reward.text.sentences import all_sentences
from vqar_reward.text.words import normalise

OTHER_LANGUAGES = "other"


@dataclass
class Topic:
    """A view of those parts of a reward. Every result has a logit from each head in its last dimension."""

    backbone: Backbone
    alignment: Alignment
    heads: nn.ModuleList
    config: VQARConfig
    masked_labels: int = 0  # hides that many of each photo's best object labels

    def of_captions(self, photos: Sequence[Photo], captions: Sequence[str]) -> Tensor:
        """A long text's vector is unsteady and mostly about its start, so such a caption is read in pieces.

        A strict reward takes the best of the pieces, also for a short caption of several sentences.
        """
        return self._by_best_claim(photos, captions) if self.config.verifier else self._by_passages(photos, captions)

    def of_texts(self, photos: Sequence[Photo], texts: Sequence[str]) -> Tensor:
        """Of normalised texts, each read whole."""
        logits = [torch.empty(0, len(self.heads), device=self.backbone.device)]
        for chunk in self.backbone.pairs(photos, texts):
            evidence = self.alignment(*chunk, self.masked_labels)
            logits.append(torch.stack([head(evidence, self.alignment.word_vectors) for head in self.heads], 1))
        return self._on_the_english_scale(torch.cat(logits), texts)

    def of_groups(self, photos: Sequence[Photo], groups: Sequence[Sequence[str]]) -> Sequence[Tensor]:
        """The same for several texts of each photo."""
        if not groups:
            return []
        logits = self.of_texts(*flattened(photos, groups))
        return logits.split([len(group) for group in groups])

    def _on_the_english_scale(self, logits: Tensor, texts: Sequence[str]) -> Tensor:
        """The backbone orders captions as well in other languages, but is less sure of a match, and of a mismatch."""
        lines = self.config.language_lines
        languages = list(map(language_of, texts)) if lines else []
        if set(languages) <= {ENGLISH}:
            return logits
        lines = lines | {ENGLISH: [1.0, 0.0]}
        by_text = to_device([lines.get(language, lines[OTHER_LANGUAGES]) for language in languages], logits.device)
        slopes, intercepts = by_text.split(1, dim=1)
        return slopes * logits + intercepts

    def _by_best_claim(self, photos: Sequence[Photo], captions: Sequence[str]) -> Tensor:
        """The verifier will charge for a false aside, so a true one need cost nothing here."""
        groups = []
        for caption in captions:
            text = normalise(caption)
            parts = list(claim_texts(caption))
            has_several_sentences = len({claim.sentence for claim in split_claims(caption)}) > 1
            if parts and self._share_in_pieces(text) > 0:
                groups.append(parts)
            elif has_several_sentences:
                groups.append([text, *parts])
            else:
                groups.append([text])
        return torch.stack([logits.amax(0) for logits in self.of_groups(photos, groups)])

    def _by_passages(self, photos: Sequence[Photo], captions: Sequence[str]) -> Tensor:
        """With no verifier, a long caption gets the mean of its stretches, less a charge for an unrelated passage."""
        texts = list(map(normalise, captions))
        logits = self.of_texts(photos, texts)
        long_rows = [row for row, text in enumerate(texts) if self._share_in_pieces(text)]
        long_photos = [photos[row] for row in long_rows]
        of_stretches = self.of_groups(long_photos, [_stretches(texts[row]) for row in long_rows])
        of_passages = self.of_groups(long_photos, [self._passages(texts[row]) for row in long_rows])
        for row, stretches, passages in zip(long_rows, of_stretches, of_passages, strict=True):
            charge = (passages.amin(0) - self.config.off_topic).clamp(max=0)
            logits[row] = logits[row].lerp(stretches.mean(0), self._share_in_pieces(texts[row])) + charge
        return logits

    def _share_in_pieces(self, text: str) -> float:
        """From 0 for a text that is read whole to 1 for one that is read in pieces."""
        whole, in_pieces = self.config.length_ramp
        return min(1.0, max(0.0, (len(text.split()) - whole) / (in_pieces - whole)))

    def _passages(self, text: str) -> list[str]:
        """The sentences, with run-on ones in overlapping pieces."""
        passages = []
        for start, end in all_sentences(text):
            for clause in text[start:end].rstrip(".!?;").split("; "):
                words = clause.split()
                if len(words) > self.config.longest_passage:
                    passages += windows(words, self.config.passage_words)
                else:
                    passages.append(words)
        return list(dict.fromkeys(" ".join(words) for words in passages if words)) or [text]


def _stretches(text: str) -> list[str]:
    """Each two neighbouring claims. A later sentence alone often lacks its subject."""
    return [". ".join(pair) for pair in pairwise(claim_texts(text))] or [text]
