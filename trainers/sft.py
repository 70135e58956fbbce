"""Tune a captioner on reference captions, or build a BLIP from a ViT and a BERT and train that."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from vqar_reward.errors import InputError, as_program
from vqar_reward.text.cider import cider
from vqar_trainers.core.trainer import greedy_captions
from vqar_trainers.core.trainer_config import option
from vqar_trainers.objectives.sft import SFTConfig, SFTTrainer
from vqar_trainers.runs.arguments import LOADER_WORKERS, DataArguments, ModelArguments, parse
from vqar_trainers.runs.build_blip import build_blip
from vqar_trainers.runs.inputs import load_photos, load_policy, with_lora
from vqar_trainers.runs.run import Run

logger = logging.getLogger("vqar_trainers.sft")


@dataclass
class BuildArguments:
    vision_encoder: str = option("google/vit-base-patch16-224", "Without --model_name_or_path, the ViT to build on.")
    text_decoder: str = option("google-bert/bert-base-uncased", "Without --model_name_or_path, the BERT to build on.")
    decoder_layers: int = option(4, "How many of BERT's layers the decoder keeps.")


@as_program()
def main(argv: Sequence[str] | None = None) -> None:
    data, model_args, build, args = parse(
        [DataArguments, ModelArguments, BuildArguments, SFTConfig], argv, dataloader_num_workers=LOADER_WORKERS
    )
    run = Run(data, args, model_args, build)
    photos, unseen = load_photos(data)
    captions = [caption for example in photos for caption in example.captions]
    if not captions:
        raise InputError(f"{data.dataset_name} has no captions. Add a .txt beside each photo, or a caption column.")

    building = model_args.model_name_or_path is None
    if building and model_args.use_peft:
        raise InputError("A new BLIP's cross-attention is untrained, so it needs full tuning. Leave out --use_peft.")
    if building:
        model, processor = build_blip(build.vision_encoder, build.text_decoder, build.decoder_layers, captions)
    else:
        model, processor = load_policy(model_args.model_name_or_path, model_args, args.bf16)
    if args.learning_rate is None:
        args.learning_rate = 1.5e-4 if building or model_args.use_peft else 1e-5

    trainer = SFTTrainer(with_lora(model, model_args), args, photos, processor)
    run.train(trainer, photos)

    unseen = [example for example in unseen if example.captions]
    if unseen and not data.dry_run:
        written = greedy_captions(trainer, trainer.captioner, [example.photo for example in unseen])
        score = cider(written, [example.captions for example in unseen]).mean()
        trainer.log({"eval_cider": float(score)})
        logger.info("Greedy CIDEr on %d unseen photos: %.3f. The first caption: %s", len(unseen), score, written[0])


if __name__ == "__main__":
    main()
