"""What every captioner's trainer has in common."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from vqar_reward import internals
from vqar_reward.captioning.prompts import MAX_NEW_TOKENS, record_prompt, resumed_prompt
from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import PhotoSet
from vqar_reward.data.pixels import PhotoNeeds
from vqar_reward.errors import without_message
from vqar_reward.runtime import changing_shapes
from vqar_trainers.captioners import Captioner, adapt
from vqar_trainers.core.batches import DecodedPhotos, collate
from vqar_trainers.core.publishing import push_model_only
from vqar_trainers.core.safeguards import KeepSpecialTokens, allow_checkpointing
from vqar_trainers.core.sharding import prepare_sharding
from vqar_trainers.core.trainer_config import CaptionerConfig

Result = TypeVar("Result")


class CaptionerTrainer(Trainer):
    """A `Trainer` over a stock or peft captioner, whose batches are `{"batch": PhotoBatch}`."""

    def __init__(
        self, model: Any, args: CaptionerConfig, train_dataset: PhotoSet, processing_class: Any, **kwargs: Any
    ) -> None:
        self.captioner = adapt(model, processing_class, args.prompt, args.feature_cache, args.image_splitting)
        record_prompt(model, processing_class, self.captioner.prompt)
        self.captioner.stock.use_kernels = False  # See `PLAIN_KERNELS`.
        if args.freeze_vision_encoder:
            for weight in self.captioner.vision_weights:
                weight.requires_grad_(False)
        super().__init__(model, args, collate, train_dataset, processing_class=processing_class, **kwargs)
        self.model_accepts_loss_kwargs = False  # Have Trainer average the loss over an accumulation window.
        self.captioner.check()
        self.add_callback(KeepSpecialTokens(model))
        allow_checkpointing(self.captioner.stock, args)
        push_model_only(self)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint: Any = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint:
            self.restore(Path(checkpoint))
        prepare_sharding(self, autocasts=True)
        # The guard spans the backward passes too, which replay the forward ones under checkpointing.
        with without_message(*KeepSpecialTokens.FALSE_WARNING), changing_shapes(self.args.device):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def restore(self, checkpoint: Path) -> None:
        """Take up what a checkpoint holds beyond `Trainer`'s own state."""
        self.captioner.prompt = resumed_prompt(checkpoint, self.args.prompt)
        record_prompt(self.model, self.processing_class, self.captioner.prompt)

    def photo_order(self) -> Sampler:
        raise NotImplementedError

    def photo_needs(self) -> PhotoNeeds:
        """Of all the models in this run."""
        return self.captioner.photo_needs

    def get_train_dataloader(self) -> DataLoader:
        args = self.args
        needs = self.photo_needs()
        if not args.dataloader_num_workers:  # Each model then resizes only the photos that its cache lacks.
            needs = needs._replace(preprocessors=())
        loader = DataLoader(
            DecodedPhotos(self.train_dataset, needs),
            args.train_batch_size,
            sampler=self.photo_order(),
            collate_fn=collate,
            drop_last=args.dataloader_drop_last,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
        )
        return self.accelerator.prepare(loader)


def through_forward(trainer: Trainer, compute: Callable[[], Result]) -> Result:
    """Run `compute` in place of the model's `forward`, in the trainer's precision.

    A wrapper acts only on passes that enter there: DDP to average their gradients, FSDP to gather the weights.
    """
    prepared = trainer.model_wrapped
    model = trainer.accelerator.unwrap_model(prepared)
    forward = model.forward

    def redirected(*_: Any) -> Result:
        model.forward = forward
        with trainer.accelerator.autocast(), internals.already_entered(model):
            return compute()

    model.forward = redirected
    try:
        unused_input = torch.empty(0)  # DDP needs an argument to send to its device.
        return prepared(unused_input)
    finally:
        model.forward = forward


@torch.no_grad()
def greedy_captions(trainer: Trainer, captioner: Captioner, photos: Sequence[Photo]) -> list[str]:
    """Every process must call this, even with no photos."""
    length = getattr(trainer.args, "max_completion_length", None) or MAX_NEW_TOKENS
    return through_forward(trainer, lambda: captioner.caption(photos, length, trainer.args.per_device_eval_batch_size))


def remove_dropout(model: nn.Module) -> None:
    """With dropout, two passes over one caption differ, which would read as KL and as a changed ratio."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():  # Attention layers keep their rate as a plain number.
            if isinstance(value, float) and ("dropout" in name or name in ("layerdrop", "drop_prob")):
                setattr(module, name, 0.0)
