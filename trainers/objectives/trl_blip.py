"""Make BLIP look like the chat models that TRL's `GRPOTrainer` and `RLOOTrainer` expect."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from vqar_reward import internals
from vqar_reward.captioning.prompts import prompt_for, record_prompt, recorded_prompt
from vqar_reward.errors import InputError, without_message
from vqar_reward.runtime import PLAIN_KERNELS, changing_shapes
from vqar_trainers.core.safeguards import KeepSpecialTokens, allow_checkpointing
from vqar_trainers.core.sharding import prepare_sharding, shard_reference

# The user's message is BLIP's text prefix.
_TEMPLATE = "{% for part in messages[-1].content if part.type == 'text' %}{{ part.text }}{% endfor %}"


def trl_trainer(trainer_class: type, model: Any, processing_class: Any, **kwargs: Any) -> Any:
    """TRL's own trainer, with the reference model, special tokens and sharding that a captioner needs."""
    model.use_kernels = False
    if args := kwargs.get("args"):
        args.model_init_kwargs = PLAIN_KERNELS | (args.model_init_kwargs or {})  # The reference is loaded with these.
    keeper = KeepSpecialTokens(model)
    with (
        without_message(trainer_class.__module__, "`model_init_kwargs` will be ignored"),
        internals.sharding_reference_by(trainer_class, shard_reference),
    ):
        trainer = trainer_class(model, processing_class=processing_class, **kwargs)
    trainer.add_callback(keeper)
    allow_checkpointing(model, trainer.args)
    trainer.train = without_message(*keeper.FALSE_WARNING)(trainer.train)
    trainer.train = changing_shapes(trainer.args.device)(trainer.train)
    prepare_sharding(trainer, autocasts=False)
    return trainer


def blip_trainer(
    trainer_class: type, model: Any, processing_class: Any, *, prompt: str | None = None, **kwargs: Any
) -> Any:
    """Build TRL's own `trainer_class` around a stock BLIP and its processor. `kwargs` go to the trainer.

    Rows have an `image` and a chat `prompt`, whose text is the same prefix in every row, or empty. An empty one
    stands for `prompt`, which is saved with the model, and is by default the prefix that it was trained behind.
    """
    text_config = model.config.text_config
    processor = BlipProcessor(processing_class.image_processor, copy.deepcopy(processing_class.tokenizer))
    processor.chat_template = _TEMPLATE
    processor.tokenizer.eos_token = processor.tokenizer.sep_token
    record_prompt(model, processor, prompt_for(model, processor, prompt))
    internals.become(model, BlipForConditionalGeneration)
    model.generation_config.eos_token_id = text_config.sep_token_id
    model.config.image_token_id = None  # TRL reads this once. BLIP has no placeholder for the photo.
    trainer = trl_trainer(trainer_class, model, processor, **kwargs)
    del model.config.image_token_id
    if trainer.ref_model is not None:  # TRL loaded it again from disk, as a plain BLIP.
        internals.become(trainer.accelerator.unwrap_model(trainer.ref_model), BlipForConditionalGeneration)
    return trainer


# Both classes keep the stock names, which are saved in the configs and tell `transformers` what to load.


class BlipProcessor(transformers.BlipProcessor):
    def __call__(self, images: Any = None, text: Any = None, **kwargs: Any) -> Any:
        """A prompt to continue: the start marker and the prefix, without the closing [SEP]."""
        prefixes = [text] if isinstance(text, str) else text
        texts = [f"{self.tokenizer.cls_token} {prefix or recorded_prompt(self)}" for prefix in prefixes]
        return super().__call__(images=images, text=texts, **kwargs | {"add_special_tokens": False})


class BlipForConditionalGeneration(transformers.BlipForConditionalGeneration):
    """TRL takes log-probabilities from `base_model`'s states and the output embeddings."""

    @property
    def base_model(self) -> Any:
        return self._last_states

    def get_output_embeddings(self) -> nn.Module:
        return self.text_decoder.get_output_embeddings()

    def generate(self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor, generation_config: Any) -> Any:
        inputs = self._decoder_inputs(pixel_values, input_ids, attention_mask)
        if generation_config.suppress_tokens == [None]:  # the placeholder that BLIP lacks
            generation_config.suppress_tokens = None
        return self.text_decoder.generate(**inputs, generation_config=generation_config)

    def _last_states(self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        inputs = self._decoder_inputs(pixel_values, input_ids, attention_mask)
        states = self.text_decoder.bert(**inputs, is_decoder=True, use_cache=False).last_hidden_state
        return BaseModelOutput(self.text_decoder.cls.predictions.transform(states))

    def _decoder_inputs(self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        if not attention_mask[:, 0].all():
            raise InputError("BLIP cannot pad its prompts. Give every row the same prefix.")
        input_ids = input_ids.clone()
        input_ids[:, 0] = self.config.text_config.bos_token_id  # As in stock `generate`: BOS, not [CLS].
        photos = self._encode(pixel_values)
        return {"input_ids": input_ids, "attention_mask": attention_mask, "encoder_hidden_states": photos}

    def _encode(self, pixel_values: Tensor) -> Tensor:
        """TRL repeats a photo for each of its captions, and shuffles them. Encode it once."""
        distinct: list[Tensor] = []
        rows = []
        for pixels in pixel_values:
            for row, known in enumerate(distinct):
                if known.equal(pixels):
                    rows.append(row)
                    break
            else:
                rows.append(len(distinct))
                distinct.append(pixels)
        return self.vision_model(pixel_values=torch.stack(distinct)).last_hidden_state[rows]
