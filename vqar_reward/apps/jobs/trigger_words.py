"""The notice that a dataset's captions seem to start with a LoRA's trigger word."""

from collections import Counter
from itertools import islice

from vqar_reward.data.sources import Source
from vqar_reward.files import read_json
from vqar_reward.reward import checkpoint
from vqar_reward.text.words import FUNCTION_WORDS, words

_SAMPLED_ROWS = 200  # Only the first rows are read, since the notice comes before every job.
_NEARLY_ALL = 0.8  # of the distinct captions


def notify_of_trigger_word(source: Source) -> None:
    """A word is unknown if the packaged reward's vocabulary lacks it, whichever scorer the job uses."""
    captions = {record.caption for record in islice(source, _SAMPLED_ROWS) if isinstance(record.caption, str)}
    first_words = [caption.split()[0] for caption in captions if caption.strip()]
    openers = Counter(word.lower().rstrip(".,:") for word in first_words)
    if source.trigger_word or openers.total() < 2:
        return
    opener, count = openers.most_common(1)[0]
    if count < _NEARLY_ALL * openers.total():
        return
    known_words = FUNCTION_WORDS.union(read_json(checkpoint.PACKAGED / "config.json")["vocabulary"])
    if any(not word.isdecimal() and word not in known_words for word in words(opener)):
        source.notify(
            f"Nearly all captions in {source} start with the unknown word '{opener}', which lowers their scores. "
            f"If it is a LoRA's trigger word, pass --trigger-word {opener}"
        )
