"""Is this text a well-formed caption? The answer needs no photo and no pass through the backbone."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from vqar_reward import ragged
from vqar_reward.frozen.backbone import Backbone
from vqar_reward.reward.config import VQARConfig
from vqar_reward.runtime import batched, to_device
from vqar_reward.text.caption_style import language_in, style_of
from vqar_reward.text.health import is_cut_off, repeats_a_phrase
from vqar_reward.text.language import ENGLISH
from vqar_reward.text.sentences import all_sentences, is_heading
from vqar_reward.text.words import normalise, words

_LONGEST_REPEAT = 4  # tokens in the longest n-gram that is marked when it comes again
_RECENT = 8  # A repeat within this many tokens gets a second mark, which tells a loop from a word's later use.
_DILATIONS = (1, 1, 2, 3)  # how far to either side each layer looks
_BATCH = 64  # texts in one pass, which bounds its memory
_LONGEST_HEADING = 4  # words. A longer one could hide broken text.
# The logits that the critic typically gives to a sound caption, and to nonsense.
_SOUND = 7.0
_MALFORMED = -12.0


class SentenceForm(NamedTuple):
    """A row for each caption."""

    penalty: Tensor  # summed over its sentences
    fluency: Tensor  # the probability that the worst is well formed


class FormCritic(nn.Module):
    """Convolutions over the backbone's word embeddings. The worst stretch of a caption decides, wherever it is."""

    def __init__(self, config: VQARConfig) -> None:
        super().__init__()
        self._config = config
        size = config.form_size
        self.word = nn.Linear(config.width, size)
        self.marks = nn.Linear(2 * _LONGEST_REPEAT + 2, size, bias=False)
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in _DILATIONS)
        self.layers = nn.ModuleList(nn.Linear(3 * size, 2 * size) for _ in _DILATIONS)
        self.fault = nn.Linear(size, 1)

    def forward(self, texts: Sequence[list[int]], embed: Callable[[Tensor], Tensor], dropout: float = 0.0) -> Tensor:
        """The logit that each text, given as token ids, is well formed."""
        device = self.fault.weight.device
        # A blank position on either side carries the start and the end marks.
        tokens = pad_sequence([torch.tensor([-1, *text, -1]) for text in texts], batch_first=True, padding_value=-1)
        distinct_tokens, token_indices = tokens.clamp(min=0).unique(return_inverse=True)
        distinct_tokens = to_device(distinct_tokens, device)
        token_indices = to_device(token_indices, device)
        is_token = to_device(tokens, device) >= 0
        text_marks = [torch.tensor(_marks(text), dtype=torch.float) for text in texts]
        marks = to_device(pad_sequence(text_marks, batch_first=True), device)
        lengths = torch.tensor([len(text) + 2 for text in texts])
        inside = to_device(torch.arange(tokens.shape[1]) < lengths[:, None], device)

        embeddings = F.rms_norm(embed(distinct_tokens), [self.word.in_features])
        embeddings = F.dropout(embeddings, dropout, training=dropout > 0)
        states = F.embedding(token_indices, self.word(embeddings)) * is_token[..., None] + self.marks(marks)
        for norm, layer, step in zip(self.norms, self.layers, _DILATIONS, strict=True):
            padded = F.pad(norm(states) * inside[..., None], (0, 0, step, step))
            neighbours = torch.cat([padded[:, : -2 * step], padded[:, step:-step], padded[:, 2 * step :]], dim=2)
            states = states + F.glu(layer(neighbours))
        faults = self.fault(states)[..., 0].float()
        return -faults.masked_fill(~inside, -torch.inf).amax(1)

    def read(self, captions: Sequence[str], backbone: Backbone, run_style: str | None = None) -> Tensor:
        """The same for captions as they were written. `run_style` is that of a tuning run."""
        rulings = to_device([ruling(caption, run_style) for caption in captions], backbone.device)
        return self._logits(list(map(normalise, captions)), backbone).where(rulings.isnan(), rulings)

    def read_sentences(self, captions: Sequence[str], backbone: Backbone, run_style: str | None = None) -> SentenceForm:
        sentences = list(map(_prose, captions))
        by_sentence = []
        for caption, caption_sentences in zip(captions, sentences, strict=True):
            by_sentence += [ruling(caption, run_style)] * len(caption_sentences)
        rulings = to_device(by_sentence, backbone.device)
        logits = self._logits(list(chain.from_iterable(sentences)), backbone).where(rulings.isnan(), rulings)
        by_caption = ragged.padded(logits, ragged.consecutive(map(len, sentences)), fill=torch.inf)
        return SentenceForm(self.penalty(by_caption).sum(1), by_caption.amin(1).sigmoid())

    def penalty(self, logits: Tensor) -> Tensor:
        """Zero for a sound caption, and falling without limit for a malformed one.

        It starts gently, because people's unusual phrases raise mild doubt, and ends steeply, so that no fault pays.
        """
        doubt = (self._config.sound_form - logits).clamp(min=0)
        gentle, steep = self._config.form_penalty
        return -(gentle * doubt + steep * doubt**2)

    def legibility(self, logits: Tensor) -> Tensor:
        """The share that a text keeps of what its truth adds. The verifier sees through a fault, and would repay it."""
        return (logits - self._config.legible_form).sigmoid()

    def _logits(self, texts: Sequence[str], backbone: Backbone) -> Tensor:
        """Of normalised texts."""
        distinct = sorted(set(texts), key=lambda text: (len(text), text))  # Alike lengths need little padding.
        logits = torch.cat([self(backbone.form_tokens(batch), backbone.embed) for batch in batched(distinct, _BATCH)])
        row_of_text = {text: row for row, text in enumerate(distinct)}
        return logits[to_device([row_of_text[text] for text in texts], logits.device)]


def ruling(caption: str, run_style: str | None) -> float:
    """A logit in place of the critic's, for a caption in a style that it does not know; or NaN, to leave it to it.

    A tuning run has one style, and only that is spared, so a policy cannot escape the critic by changing to another.
    """
    if run_style == ENGLISH:
        return math.nan
    style = style_of(caption, run_style or ENGLISH)
    if run_style and language_in(style) != language_in(run_style):
        return _MALFORMED
    is_spared = style != ENGLISH and run_style in (None, style)
    return _SOUND if is_spared and not (repeats_a_phrase(caption) or is_cut_off(caption)) else math.nan


def _prose(caption: str) -> list[str]:
    """Its sentences, normalised and without Markdown. Only a short heading or label is let off."""
    sentences = []
    for start, end in all_sentences(caption):
        sentence = caption[start:end]
        label, _, rest = sentence.rpartition(":**")  # A list's item may start with "**Label:**".
        if is_heading(sentence):
            if len(words(sentence)) > _LONGEST_HEADING:
                sentences.append(sentence.rstrip(":*_ "))
        else:
            sentences.append(rest if len(words(label)) <= _LONGEST_HEADING else sentence)
    return [normalise(sentence.replace("**", "")) for sentence in sentences] or [""]


def _marks(text: list[int]) -> list[list[bool]]:
    """For each position: whether the 1 to 4 tokens that end there came before, and came lately; start; end."""
    last_ends: dict[tuple[int, ...], int] = {}
    rows = []
    for end in range(1, len(text) + 1):
        row = []
        for size in range(1, _LONGEST_REPEAT + 1):
            if size > end:
                row += [False, False]
                continue
            ngram = tuple(text[end - size : end])
            came_before = ngram in last_ends
            came_lately = came_before and end - last_ends[ngram] <= _RECENT
            row += [came_before, came_lately]
            last_ends[ngram] = end
        rows.append([*row, False, False])
    no_repeats = [False] * (2 * _LONGEST_REPEAT)
    start_row = [*no_repeats, True, False]
    end_row = [*no_repeats, False, True]
    return [start_row, *rows, end_row]
