"""A long text's vector is unsteady and mostly about its start, so the fast reward reads such a text in pieces."""

from itertools import pairwise

from vqar_reward.scorers.encoders import windows
from vqar_reward.scorers.vqar.config import VQARConfig
from vqar_reward.text.claims import claim_texts
from vqar_reward.text.sentences import all_sentences


def length_share(text: str, config: VQARConfig) -> float:
    """From 0 for a text that is read whole to 1 for one that is read in pieces."""
    whole, in_pieces = config.length_ramp
    return min(1.0, max(0.0, (len(text.split()) - whole) / (in_pieces - whole)))


def stretches(text: str) -> list[str]:
    """Each two neighbouring claims. A later sentence alone often lacks its subject."""
    return [". ".join(pair) for pair in pairwise(claim_texts(text))] or [text]


def passages(text: str, config: VQARConfig) -> list[str]:
    """The sentences, with run-on ones in overlapping pieces."""
    parts = [part.split() for start, end in all_sentences(text) for part in text[start:end].rstrip(".!?;").split("; ")]
    pieces = [windows(part, config.passage_words) if len(part) > config.longest_passage else [part] for part in parts]
    return list(dict.fromkeys(" ".join(piece) for own in pieces for piece in own if piece)) or [text]
