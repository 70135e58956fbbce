"""What a job does to each pair of photo and caption."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from vqar_reward.apps.jobs.journal import Result
from vqar_reward.data.images import Photo
from vqar_reward.data.pairs import each_pair
from vqar_reward.scorers.claim_verifier import as_verifier
from vqar_reward.scorers.scorer import AT_ONCE, Scorer

Pair = tuple[Photo, str]


class Task(NamedTuple):
    reward: Scorer
    fingerprint: str
    work: Callable[[list[Photo], list[str]], list[Result]]

    @classmethod
    def scoring(cls, reward: Scorer, through: Scorer | None = None) -> "Task":
        """`through` gives the scores in the reward's place, as a screen does."""
        scorer = through or reward

        def score(photos: list[Photo], captions: list[str]) -> list[Result]:
            return [Result(logit=logit) for logit in _log_odds(scorer, photos, captions)]

        return cls(reward, scorer.fingerprint, score)

    @classmethod
    def grading(cls, reward: Scorer) -> "Task":
        def grade(photos: list[Photo], captions: list[str]) -> list[Result]:
            results = []
            for start in range(0, len(captions), AT_ONCE):
                batch = slice(start, start + AT_ONCE)
                logits = _log_odds(reward, photos[batch], captions[batch])
                grades = reward.grades(photos[batch], captions[batch]).tolist()
                results += [Result(logit=logit, grade=grade) for logit, grade in zip(logits, grades, strict=True)]
            return results

        return cls(reward, f"{reward.fingerprint} grades", grade)

    @classmethod
    def pruning(cls, reward: Scorer, threshold: float) -> "Task":
        verifier = as_verifier(reward)

        def prune(photos: list[Photo], captions: list[str]) -> list[Result]:
            return [Result(pruned=text) for text in verifier.prune(photos, captions, threshold=threshold)]

        return cls(reward, f"{reward.fingerprint} {threshold}", prune)

    def results(self, pairs: list[Pair], known: Mapping[str | None, Result]) -> list[Result]:
        """One for each pair. Only those whose digest is not `known` are worked on."""
        digests = [digest(self.fingerprint, photo.key, caption) for photo, caption in pairs]
        new_pairs = [pair for pair, key in zip(pairs, digests, strict=True) if key not in known]
        new_results = iter(each_pair(self.work, new_pairs, lambda error: Result(error=str(error))) if new_pairs else [])
        results = []
        for key in digests:
            result = known[key] if key in known else next(new_results)
            results.append(result if result.error else result._replace(digest=key))
        return results


def _log_odds(scorer: Scorer, photos: list[Photo], captions: list[str]) -> list[float]:
    """Of the scores, which a journal holds in this form since it does not round to a tie."""
    return (scorer.logits(photos, captions) - scorer.midpoint).tolist()


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]
