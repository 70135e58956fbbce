"""The pretrained models inside a reward. A captioner that was tuned to please one of them may have learned to fool it.

They are read from a scorer's description, which is all that a server or a model card tells.
"""

import re

UNKNOWN = "unknown"  # as a part: some reward took part, and nothing says which
_FROZEN_MODEL = re.compile(r"(\S+)(?: at \S+)? in b?float\d+")  # as in "google/siglip2 at 75de2d5 in float32"
_CONTENT_HASH = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")


def reward_parts(description: str, fingerprint: str = "") -> frozenset[str]:
    """The backbone and the verifier, or a judge's own model. No folder is named, so the parts may be published.

    A model is known by the last part of its name, and one in a local folder by its content too.
    """
    names = _FROZEN_MODEL.findall(description) or description.partition(",")[0].split()[-1:]
    last_parts = {re.split(r"[/\\]", name.rstrip("/\\"))[-1].lower() for name in names}
    return frozenset(last_parts | set(_CONTENT_HASH.findall(fingerprint)))
