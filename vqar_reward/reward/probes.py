"""Linear probes that turn the verifier's states into verdicts, and what those verdicts add to a score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqar_reward import ragged
from vqar_reward.claims.splitting import Claim
from vqar_reward.claims.verdicts import Verdict, first_uses, weakest
from vqar_reward.frozen.verifier import ClaimStates
from vqar_reward.reward.config import VQARConfig
from vqar_reward.runtime import to_device
from vqar_reward.text.words import FUNCTION_WORDS, word_spans, words

ClaimsByCaption = Sequence[Sequence[Claim]]

_DOUBT_TERMS = 4  # the columns of `doubt_terms`
_REPEAT_TERMS = 6  # the columns of `ClaimProbes.repeat_terms`
_MOST_CELLS = 1 << 26  # in a padded table, or one long caption would make all of its batch as long
_RARE = -5.0  # The logit that an untaught probe gives, so that it marks no claim.


class ClaimProbes(nn.Module):
    # States share a large part. These standardise it away, before claims are compared with each other.
    word_mean: Tensor
    word_scale: Tensor
    claim_mean: Tensor
    claim_scale: Tensor

    def __init__(self, config: VQARConfig) -> None:
        super().__init__()
        self._config = config
        claim_width = config.verifier_width
        word_width = claim_width // 2
        self.claim = _blank_probe(claim_width)  # whether a claim is true
        self.word = _blank_probe(word_width)  # whether a word lies in a false phrase
        self.mix = _blank_probe(_DOUBT_TERMS)  # corrects `claim` by the doubts about its words
        self.vague = _blank_probe(claim_width, bias=_RARE)
        self.repeat = _blank_probe(_REPEAT_TERMS, bias=_RARE)
        self.register_buffer("word_mean", torch.zeros(word_width))
        self.register_buffer("word_scale", torch.ones(word_width))
        self.register_buffer("claim_mean", torch.zeros(claim_width))
        self.register_buffer("claim_scale", torch.ones(claim_width))

    def forward(self, claims: ClaimsByCaption, states: ClaimStates) -> list[list[Verdict]]:
        """`states` are those of all the claims, caption after caption."""
        if not any(claims):
            return [[] for _ in claims]
        claim_logits = self.claim(states.claims)[:, 0]
        word_logits = self.word(states.words)[:, 0]
        claim_logits = claim_logits + self.mix(doubt_terms(claim_logits, word_logits, states.word_rows))[:, 0]
        scale, bias = self._config.claim_calibration
        vague = self.vague(states.claims).sigmoid()
        repeats = self.repeat(self.repeat_terms(claims, states)).sigmoid()

        by_claim = torch.column_stack([scale * claim_logits + bias, vague, repeats]).tolist()
        doubts = word_logits.sigmoid().tolist()
        findings = zip(by_claim, states.word_rows, strict=True)

        verdicts = []
        for caption_claims in claims:
            caption_verdicts = []
            for index, claim in enumerate(caption_claims):
                (logit, is_vague, is_repeat), word_rows = next(findings)
                if index == 0:  # A first claim has nothing to repeat.
                    is_repeat = 0.0
                word_doubts = tuple(doubts[row] for row in rows_of_written_words(claim, word_rows))
                caption_verdicts.append(Verdict(claim, logit, is_vague, is_repeat, word_doubts))
            verdicts.append(caption_verdicts)
        return verdicts

    def repeat_terms(self, claims: ClaimsByCaption, states: ClaimStates) -> Tensor:
        """For each claim: how much of it its caption's earlier ones said, in the same words or in alike states."""
        word_rows = states.word_rows
        claim_rows = ragged.consecutive(map(len, claims))
        word_vectors = F.normalize((states.words - self.word_mean) / self.word_scale, dim=1)
        mean_word_vectors = F.normalize(ragged.pooled(word_vectors, word_rows, "mean"), dim=1)
        claim_vectors = F.normalize((states.claims - self.claim_mean) / self.claim_scale, dim=1)

        all_claims = [claim for caption_claims in claims for claim in caption_claims]
        is_new: list[list[bool]] = []  # for each word of each claim
        for caption_claims in claims:
            is_new += first_uses([claim.text for claim in caption_claims])
        new_rows = list(map(rows_of_new_words, all_claims, word_rows, is_new))
        content_counts = [sum(word not in FUNCTION_WORDS for word in words(claim.text)) for claim in all_claims]
        new_shares = [len(rows) / max(1, count) for rows, count in zip(new_rows, content_counts, strict=True)]

        word_rows_by_caption = [[word_rows[row] for row in rows] for rows in claim_rows]
        likeness = _best_earlier_match(word_vectors, word_rows_by_caption)
        novelty = (1 - likeness)[:, None]
        single_rows = [[[row] for row in rows] for rows in claim_rows]  # In the last two terms, a claim has one vector.
        terms = [
            to_device(new_shares, likeness.device),
            ragged.pooled(novelty, new_rows, "sum").log1p(),
            1 - ragged.pooled(novelty, new_rows, "mean"),
            ragged.padded(likeness, new_rows, fill=1.0).amin(1),
            _best_earlier_match(mean_word_vectors, single_rows),
            _best_earlier_match(claim_vectors, single_rows),
        ]
        return torch.column_stack(terms)


class TruthBonus(nn.Module):
    """What its weakest claim adds to a caption's topic logit.

    It levels off both ways, so safe words gain nothing, and false captions are still ordered by their topic.
    """

    def __init__(self, config: VQARConfig) -> None:
        super().__init__()
        self._config = config
        self.weight = nn.Parameter(torch.tensor(3.0))  # of a caption that is surely true, in logits
        self.centre = nn.Parameter(torch.tensor(1.0))
        self.sharpness = nn.Parameter(torch.tensor(0.5))

    def forward(self, topic: Tensor, weakest_claim: Tensor) -> Tensor:
        unrelated, related = self._config.topic_ramp
        relevance = ((topic - unrelated) / (related - unrelated)).clamp(0, 1)
        return relevance * self.weight * (self.sharpness * (weakest_claim - self.centre)).sigmoid()

    def weakest_claims(self, verdicts: Sequence[Sequence[Verdict]]) -> Tensor:
        """Each caption's, as a logit."""
        logits = [weakest(caption_verdicts, self._config.weakest_sharpness) for caption_verdicts in verdicts]
        return to_device(logits, self.weight.device)

    def claims_that_count(self, claims: ClaimsByCaption, topic: Tensor) -> ClaimsByCaption:
        """Truth adds nothing to a caption about something else, so the verifier need not read that."""
        is_related = (topic > self._config.topic_ramp[0]).tolist()
        return [caption_claims if related else [] for caption_claims, related in zip(claims, is_related, strict=True)]


def doubt_terms(claim_logits: Tensor, word_logits: Tensor, word_rows: ragged.Groups) -> Tensor:
    """For each claim: its own logit, its words' logits at their worst and summed, and its length."""
    by_claim = ragged.padded(word_logits, word_rows, fill=-torch.inf)
    lengths = to_device([float(len(rows)) for rows in word_rows], word_logits.device)
    return torch.column_stack([claim_logits, by_claim.amax(1), by_claim.logsumexp(1), lengths.log()])


def rows_of_written_words(claim: Claim, word_rows: Sequence[int]) -> list[int]:
    """The verifier reads a normalised claim, in which some words may be joined or parted. Each gets the nearest."""
    count = len(word_spans(claim.text))
    return [word_rows[index * len(word_rows) // count] for index in range(count)]


def rows_of_new_words(claim: Claim, word_rows: Sequence[int], is_new: Sequence[bool]) -> list[int]:
    written_rows = rows_of_written_words(claim, word_rows)
    return [row for row, is_new_word in zip(written_rows, is_new, strict=True) if is_new_word]


def _best_earlier_match(vectors: Tensor, rows_by_caption: Sequence[ragged.Groups]) -> Tensor:
    """For each unit vector, its highest cosine with one of an earlier claim of its caption, or -1 if there is none.

    `rows_by_caption` has, for each caption, each claim's rows. Together they are all the rows, in order.
    """
    longest = max(sum(map(len, caption)) for caption in rows_by_caption)
    if len(rows_by_caption) > 1 and len(rows_by_caption) * longest * max(longest, vectors.shape[1]) > _MOST_CELLS:
        half = len(rows_by_caption) // 2
        halves = rows_by_caption[:half], rows_by_caption[half:]
        return torch.cat([_best_earlier_match(vectors, captions) for captions in halves])

    rows = []
    claim_numbers = []  # for each of `rows`, which of its caption's claims it belongs to
    for caption in rows_by_caption:
        rows.append([row for claim_rows in caption for row in claim_rows])
        claim_numbers.append([number for number, claim_rows in enumerate(caption) for _ in claim_rows])
    table = ragged.padded(vectors, rows, fill=0.0)
    numbers = ragged.as_table(claim_numbers, fill=len(vectors), device=vectors.device)  # Padding is never earlier.
    is_earlier = numbers[:, None, :] < numbers[:, :, None]
    best = (table @ table.mT).where(is_earlier, -1.0).amax(2)

    filled_cells: list[int] = []
    for table_row, caption_rows in enumerate(rows):
        first_cell = table_row * best.shape[1]
        filled_cells += range(first_cell, first_cell + len(caption_rows))
    return best.flatten()[to_device(torch.tensor(filled_cells, dtype=torch.long), vectors.device)]


def _blank_probe(width: int, bias: float = 0.0) -> nn.Linear:
    probe = nn.Linear(width, 1)
    nn.init.zeros_(probe.weight)
    nn.init.constant_(probe.bias, bias)
    return probe
