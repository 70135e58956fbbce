"""Everything about a reward but its tensors."""

from dataclasses import field

from transformers import PreTrainedConfig

from vqar_reward.errors import InputError

# The defaults below are what earlier versions scored with, so they must never change. See `migration.py`.
FORMAT_VERSION = 4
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

    format_version: int = FORMAT_VERSION
    backbone: str = DEFAULT_BACKBONE
    backbone_revision: str | None = None
    includes_backbone: bool = False  # The saved folder holds a copy, and one of any verifier.
    width: int = 768  # of the backbone's vectors

    verifier: str | None = None  # the chat model of a strict reward
    verifier_revision: str | None = None
    verifier_width: int = 0  # of a claim's states, which is twice the verifier's hidden size
    verifier_question: str = 'Does this image show "{}"? Answer yes or no.'
    verifier_depth: float = 5 / 8  # of its language model. The later layers only put into words what these have found.
    claim_calibration: list[float] = field(default_factory=lambda: [1.0, 0.0])  # a scale and a bias for their logits
    weakest_sharpness: float = 2.0  # of the soft minimum over a caption's claims
    # The heads' logit below which a caption is about something else, and that from which truth counts in full.
    topic_ramp: list[float] = field(default_factory=lambda: [-5.25, -4.5])
    legible_form: float = -3.0  # the form logit at which a caption keeps half of what its truth adds

    verifier_languages: list[str] | None = None  # those that its probes learned, where that is known

    # In the folder of a calibrated judge, which `JudgedReward` reads: that one's name, folder or URL.
    judge: str | None = None
    judge_revision: str | None = None

    has_grade: bool = False
    counts_facts: bool = False  # Its grade has learned from counted facts, and not from preferences alone.

    prices: dict[str, float] = field(  # of the tally, by which a strict reward with no grade chooses; see `Prices`
        default_factory=lambda: {"false_claim": 1.0, "stake": 0.5, "word": 0.1, "most_words": 12, "fee": 0.05}
    )
    tally_topic: float = 0.2  # the tally's weight for the heads' logit
    tally_form: float = 0.5  # and for each sentence's form penalty

    members: int = 5  # heads in the ensemble
    hidden_size: int = 128
    rank: int = 8  # of the learned part of each bilinear form
    object_labels: int = 16  # for each photo
    terms: list[str] = field(default_factory=lambda: list(TERMS))  # those that are switched on
    bilinear: bool = True
    attention: bool = True
    word_sharpness: float = 10.0  # of the attention to labels, and of the soft minimum over a caption's words

    form_size: int = 128
    sound_form: float = 4.0  # From this logit up there is no penalty, so a policy gains nothing from a sound caption.
    form_penalty: list[float] = field(default_factory=lambda: [0.1, 0.02])  # for each logit below, and its square

    # A text is read whole up to this many words, and in pieces from that many. A strict reward switches at the first.
    length_ramp: list[int] = field(default_factory=lambda: [40, 48])
    longest_passage: int = 24  # words. A longer sentence is read in overlapping pieces.
    passage_words: int = 12  # in each of those pieces
    # Unrelated sentences lie near -7, and true ones that say little, such as "the lighting is soft", above this.
    off_topic: float = -4.0

    # For each language, or "other": a slope and an intercept that put the heads' logits on their scale for English.
    language_lines: dict[str, list[float]] = field(default_factory=dict)

    vocabulary: list[str] = field(default_factory=list)
    nouns: int = 0  # The vocabulary starts with this many nouns, which serve as object labels.

    logit_scale: float = 1.0  # one over the calibration temperature
    logit_bias: float = 0.0
    cosine_calibration: list[float] = field(default_factory=lambda: [1.0, 0.0])  # the same two, for the baseline
    thresholds: dict[str, float] = field(default_factory=dict)  # the best score threshold for each F-beta
    cosine_thresholds: dict[str, float] = field(default_factory=dict)
    gate: dict = field(default_factory=dict)  # the fields of `Gate`, if one was set since the last fitting

    trained_photos: list[str] = field(default_factory=list)  # content hashes, including `calibration_photos`
    calibration_photos: list[str] = field(default_factory=list)  # They chose a few numbers, and no weight.
    provenance: dict = field(default_factory=dict)  # what the model card says

    def __post_init__(self, **kwargs: object) -> None:
        if self.format_version > FORMAT_VERSION:
            raise InputError(
                f"This reward has format version {self.format_version} and this release reads up to {FORMAT_VERSION}. "
                "Upgrade vqar-reward to read it."
            )
        self.format_version = FORMAT_VERSION  # The defaults have filled in what an earlier version lacks.
        super().__post_init__(**kwargs)
