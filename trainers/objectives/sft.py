"""The supervised stage: maximum likelihood on reference captions."""

import random
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from vqar_reward.data.photo_sets import Example
from vqar_reward.errors import InputError
from vqar_trainers.captioners import Captioner
from vqar_trainers.core.trainer import CaptionerTrainer, through_forward
from vqar_trainers.core.trainer_config import CaptionerConfig, option

MAX_CAPTIONS = 5  # of a photo in one step, as many as COCO has. It bounds a batch's memory.


@dataclass
class SFTConfig(CaptionerConfig):
    output_dir: str | None = option("runs/sft", "Where the captioner is saved.")
    learning_rate: float | None = option(None, "By default 1e-5 for a checkpoint and 1.5e-4 for a new build or LoRA.")
    num_train_epochs: float = option(2.0, "Passes over the photos.")
    warmup_steps: float = option(0.05, "Steps, or the share of them, over which the learning rate rises.")
    weight_decay: float = option(0.05, "AdamW's weight decay.")
    logging_steps: float = option(50, "Log every this many steps.")


def supervised_loss(captioner: Captioner, examples: list[Example], max_length: int, rng: random.Random) -> Tensor:
    """Mean negative log-likelihood of a token, over up to five captions of each photo."""
    copies = min(MAX_CAPTIONS, max(len(example.captions) for example in examples))
    drawn = [rng.sample(example.captions, min(copies, len(example.captions))) for example in examples]
    # Photos share their encoding only when all have as many captions, so short lists are filled up and masked.
    captions = []
    for texts in drawn:
        captions += [caption.strip() for caption in texts]
        captions += [""] * (copies - len(texts))
    tokens, mask = captioner.tokenize(captions, max_length)
    mask = mask & mask.new_tensor([bool(caption) for caption in captions])[:, None]
    log_probs, _ = captioner.log_probs([example.photo for example in examples], tokens)
    return -(log_probs * mask).sum() / mask.sum().clamp(min=1)


class SFTTrainer(CaptionerTrainer):
    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        rng = random.Random(f"{self.args.seed} {self.state.global_step}")
        batch = inputs["batch"]
        for error in batch.errors:
            if error:
                raise InputError(error)
        length = self.args.max_completion_length
        return through_forward(self, lambda: supervised_loss(self.captioner, batch.examples, length, rng))

    def photo_order(self) -> Sampler[int]:
        """Batch photos whose longest captions are alike, to save padding."""
        lengths = [max(map(len, example.captions), default=0) for example in self.train_dataset]
        return LengthGroupedSampler(self.args.train_batch_size * self.args.gradient_accumulation_steps, lengths=lengths)
