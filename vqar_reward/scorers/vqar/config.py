"""Everything about a reward but its tensors."""

from dataclasses import field

from transformers import PreTrainedConfig

from vqar_reward.errors import InputError

FORMAT_VERSION = 2  # It added the verifier. A reward without one is still written as version 1.
DEFAULT_BACKBONE = "google/siglip2-base-patch16-224"

# The numbers that a head weighs. The three pairings are the paper's bilinear scores.
TERMS = (
    "cosine",
    "photo_caption",
    "labels_photo",
    "labels_caption",
    "attended_label",
    "weakest_word",
    "length",
    "photo_hubness",
)


class VQARConfig(PreTrainedConfig):
    model_type = "vqar"

    format_version: int = 1
    backbone: str = DEFAULT_BACKBONE
    backbone_revision: str | None = None
    includes_backbone: bool = False  # The saved folder holds a copy, and one of any verifier.
    width: int = 768  # of the backbone's vectors

    verifier: str | None = None  # the chat model of a strict reward
    verifier_revision: str | None = None
    verifier_width: int = 0

    members: int = 5  # heads in the ensemble
    hidden_size: int = 128
    rank: int = 8  # of the learned part of each bilinear form
    object_labels: int = 16  # for each photo
    terms: list[str] = field(default_factory=lambda: list(TERMS))  # those that start from the backbone's alignment
    bilinear: bool = True
    attention: bool = True
    form_size: int = 128

    vocabulary: list[str] = field(default_factory=list)
    nouns: int = 0  # The vocabulary starts with this many nouns, which serve as object labels.

    logit_scale: float = 1.0  # one over the calibration temperature
    logit_bias: float = 0.0
    cosine_calibration: list[float] = field(default_factory=lambda: [1.0, 0.0])  # the same two, for the baseline
    thresholds: dict[str, float] = field(default_factory=dict)  # the best score threshold for each F-beta
    cosine_thresholds: dict[str, float] = field(default_factory=dict)

    trained_photos: list[str] = field(default_factory=list)  # content hashes, with those of the next line
    calibration_photos: list[str] = field(default_factory=list)  # They chose a few numbers, and no weight.
    provenance: dict = field(default_factory=dict)  # what the model card says

    def __post_init__(self, **kwargs: object) -> None:
        if self.format_version > FORMAT_VERSION:
            raise InputError(
                f"This reward has format version {self.format_version} and this release reads up to {FORMAT_VERSION}. "
                "Upgrade vqar-reward to read it."
            )
        super().__post_init__(**kwargs)
