"""Any number of pairs, as batches in which each photo is read once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from vqar_reward.claims.splitting import claim_texts
from vqar_reward.data.images import Photo
from vqar_reward.runtime import batched
from vqar_reward.text.words import normalise

_PAIRS = 512  # Their words' states take about 150 MB if all are paragraphs.
_SLOW_PAIRS = 64  # So many take the verifier up to a minute on a CPU, and progress should show.


def distinct(photos: list[Photo], captions: list[str], by_claims: bool) -> tuple[list[Photo], list[str], list[int]]:
    """Each pair that reads differently once, so that equal pairs tie exactly; and every pair's index among those."""
    readings = {caption: (normalise(caption), claim_texts(caption) if by_claims else ()) for caption in set(captions)}
    keys = [(photo.key, readings[caption]) for photo, caption in zip(photos, captions, strict=True)]
    row_of_key = {key: row for row, key in enumerate(keys)}
    index_of_key = {key: index for index, key in enumerate(row_of_key)}
    kept_photos = [photos[row] for row in row_of_key.values()]
    kept_captions = [captions[row] for row in row_of_key.values()]
    return kept_photos, kept_captions, [index_of_key[key] for key in keys]


def by_photo(photos: Sequence[Photo], is_slow: bool, progress: bool) -> Iterator[list[int]]:
    """Batches of rows, with those of one photo next to each other."""
    rows_of: dict[str, list[int]] = defaultdict(list)
    for row, photo in enumerate(photos):
        rows_of[photo.key].append(row)
    ordered = (row for rows in rows_of.values() for row in rows)
    with tqdm(total=len(photos), desc="Scoring", unit=" pairs", disable=not progress, delay=2) as bar:
        for rows in batched(ordered, _SLOW_PAIRS if is_slow else _PAIRS):
            yield rows
            bar.update(len(rows))


def gathered(
    work: Callable[[list[Photo], list[str]], Sequence[Tensor]],
    photos: Sequence[Photo],
    captions: Sequence[str],
    batches: Iterable[list[int]],
) -> list[Tensor]:
    """The tensors that `work` makes of each batch, joined on the CPU, with their rows in the order of the pairs."""
    order: list[int] = []
    results = []
    for rows in batches:
        order += rows
        outputs = work([photos[row] for row in rows], [captions[row] for row in rows])
        results.append([part.cpu() for part in outputs])
    inverse_order = torch.tensor(order).argsort()
    return [torch.cat(parts)[inverse_order] for parts in zip(*results, strict=True)]
