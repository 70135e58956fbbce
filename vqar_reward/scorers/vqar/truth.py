"""The strict reward's part: probes that turn the verifier's states into verdicts, and what those add to a score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqar_reward.scorers.verifier import States
from vqar_reward.scorers.vqar.config import VQARConfig
from vqar_reward.text.claims import Claim
from vqar_reward.text.verdicts import Verdict, first_uses
from vqar_reward.text.words import FUNCTION_WORDS, word_spans, words

DOUBT_TERMS, ECHO_TERMS = 4, 6


class Truth(nn.Module):
    """A reward of format 2 has `probe` alone, and so tells nothing of words, vagueness or repeats."""

    state_mean: Tensor  # of the words that it learned from, whose states share a large part
    state_scale: Tensor
    claim_mean: Tensor  # the same, of whole claims
    claim_scale: Tensor

    def __init__(self, config: VQARConfig) -> None:
        super().__init__()
        self._config, width = config, config.verifier_width
        self.probe = _zero_line(width)  # whether a claim is true
        self.weight = nn.Parameter(torch.tensor(3.0))  # of a caption that is surely true, in logits
        self.centre = nn.Parameter(torch.tensor(1.0))
        self.sharpness = nn.Parameter(torch.tensor(0.5))
        if config.reads_words:
            self.word = _zero_line(width // 2)  # whether a word lies in a false phrase
            self.mix = _zero_line(DOUBT_TERMS)  # corrects `probe` by the doubts about the claim's words
            self.vague, self.repeat = _zero_line(width, bias=-5.0), _zero_line(ECHO_TERMS, bias=-5.0)
            self.register_buffer("state_mean", torch.zeros(width // 2))
            self.register_buffer("state_scale", torch.ones(width // 2))
            self.register_buffer("claim_mean", torch.zeros(width))
            self.register_buffer("claim_scale", torch.ones(width))

    def forward(self, topic: Tensor, weakest: Tensor) -> Tensor:
        """What to add to `topic`. It levels off both ways, so safe words gain nothing and false ones rank by topic."""
        unrelated, related = self._config.topic_ramp
        relevance = ((topic - unrelated) / (related - unrelated)).clamp(0, 1)
        return relevance * self.weight * (self.sharpness * (weakest - self.centre)).sigmoid()

    def verdicts(self, claims: Sequence[Claim], states: Sequence[States]) -> list[Verdict]:
        """Of one caption's claims. The states are on the CPU, and so is this arithmetic, which is slight."""
        if not claims:
            return []
        whole, (scale, bias) = torch.stack([one.claim for one in states]), self._config.claim_calibration
        logits = _read(self.probe, whole)
        if not self._config.reads_words:
            return list(map(Verdict, claims, (scale * logits + bias).tolist()))
        doubts = _read(self.word, torch.cat([one.words for one in states])).split([len(one.words) for one in states])
        logits = logits + _read(self.mix, doubt_terms(logits, doubts))
        repeats = _read(self.repeat, self.echo_terms(claims, states)).sigmoid()
        columns = scale * logits + bias, _read(self.vague, whole).sigmoid(), torch.cat([torch.zeros(1), repeats])
        rows = zip(claims, torch.stack(columns, 1).tolist(), doubts, strict=True)
        return [
            Verdict(claim, logit, vague, repeat, _for_words_of(claim, own.sigmoid().tolist()))
            for claim, (logit, vague, repeat), own in rows
        ]

    def echo_terms(self, claims: Sequence[Claim], states: Sequence[States]) -> Tensor:
        """For each claim but the first: how much of it the earlier ones said, in the same words or in alike states."""
        mean, scale = self.state_mean.cpu(), self.state_scale.cpu()
        vectors = [F.normalize((one.words - mean) / scale, dim=1) for one in states]
        gists = F.normalize(torch.stack([own.mean(0) for own in vectors]), dim=1)
        wholes = torch.stack([one.claim for one in states])
        wholes = F.normalize((wholes - self.claim_mean.cpu()) / self.claim_scale.cpu(), dim=1)
        rows = []
        for at, new in list(enumerate(first_uses([claim.text for claim in claims])))[1:]:
            content = sum(word not in FUNCTION_WORDS for word in words(claims[at].text))
            likeness = (vectors[at] @ torch.cat(vectors[:at]).T).amax(1)
            of_new = likeness[_nearest(len(new), len(likeness))][new] if any(new) else torch.ones(1)
            by_word = [sum(new) / max(1, content), (1 - of_new).sum().log1p(), of_new.mean(), of_new.min()]
            by_claim = [(own[:at] @ own[at]).max() for own in (gists, wholes)]
            rows.append([*by_word, *by_claim])
        return torch.tensor(rows, dtype=torch.float32).view(-1, ECHO_TERMS)


def sum_of_words(states: Sequence[States], is_chosen: Sequence[Sequence[bool]], width: int) -> Tensor:
    """Over one caption's claims, of the states of the written words that are chosen."""
    total = torch.zeros(width)
    for claim_states, flags in zip(states, is_chosen, strict=True):
        if any(flags):
            total += claim_states.words[_nearest(len(flags), len(claim_states.words))][flags].sum(0)
    return total


def doubt_terms(logits: Tensor, doubts: Sequence[Tensor]) -> Tensor:
    """For each claim: its own logit, its words' logits at their worst and summed, and its length."""
    rows = [[own.max(), own.logsumexp(0), own.new_tensor(len(own)).log()] for own in doubts]
    return torch.column_stack([logits, torch.tensor(rows)])


def _for_words_of(claim: Claim, doubts: list[float]) -> tuple[float, ...]:
    return tuple(doubts[at] for at in _nearest(len(word_spans(claim.text)), len(doubts)))


def _nearest(written: int, read: int) -> list[int]:
    """Each written word's place among those that were read. They differ only where normalising joins or parts some."""
    return [at * read // written for at in range(written)]


def _zero_line(width: int, bias: float = 0.0) -> nn.Linear:
    line = nn.Linear(width, 1)
    nn.init.zeros_(line.weight)
    nn.init.constant_(line.bias, bias)
    return line


def _read(line: nn.Linear, values: Tensor) -> Tensor:
    return F.linear(values, line.weight.cpu(), line.bias.cpu())[:, 0]
