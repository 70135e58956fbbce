"""Any `AutoModelForImageTextToText` model, through its stock processor, `forward` and `generate`."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from vqar_reward.captioning.prompts import captioner_inputs
from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError
from vqar_trainers.captioners.captioner import Captioner, Pick, inputs_of

# A checkpoint's own decoding settings are no part of the policy.
_PLAIN_DECODING: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_PLAIN_DECODING |= {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0, "disable_compile": True}
_PLAIN_DECODING |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "bad_words_ids"))
# Two shapes, so that a model that reads a photo at its own size must pad one prompt.
_PROBES = [Photo(Image.linear_gradient("L").resize(size)) for size in ((224, 224), (448, 160))]
_TOLERANCE = 0.25  # nats a token. Half precision stays well within it, and a wrong mask or position does not.


class General(Captioner):
    """Each photo brings its own prompt and extras. It is encoded again for each caption, so this is the slow path."""

    lora_targets = r"(?!.*(vision|visual|image)).*\.(q_proj|k_proj|v_proj|o_proj|out_proj|qkv_proj)"
    vision_parts = tuple(
        f"model.{part}"
        for part in "visual vision_model vision_tower connector multi_modal_projector image_newline".split()
    )

    def check(self) -> None:
        """Refuse a model whose `generate` and `forward` disagree, since it would learn from the wrong numbers."""
        kind = self.stock.config.model_type
        try:
            samples = self.sample(_PROBES, max_length=4)
            with torch.no_grad():
                teacher_forced, _ = self.log_probs(_PROBES, samples.tokens)
                gap = (teacher_forced - samples.log_probs)[samples.mask].abs().mean()
        except (ValueError, TypeError, RuntimeError, KeyError, IndexError) as error:
            raise InputError(
                f"'{kind}' models cannot be tuned: captioning two photos failed with {error!r}."
            ) from error
        if not gap < _TOLERANCE:
            raise InputError(
                f"'{kind}' models cannot be tuned: `generate` and `forward` differ by {gap:.2f} nats a token."
            )

    def _draw(self, photos: Sequence[Photo], copies: int, max_length: int, pick: Pick) -> tuple[Tensor, Tensor]:
        tokens: list[Tensor] = []
        log_probs: list[Tensor] = []

        def leave_only_the_pick(_: Tensor, logits: Tensor) -> Tensor:
            token, log_prob = pick(logits)
            tokens.append(token)
            log_probs.append(log_prob)
            return torch.full_like(logits, -torch.inf).scatter(1, token[:, None], 0.0)

        self.stock.generate(
            **self._inputs(photos, copies),
            **_PLAIN_DECODING,
            logits_processor=[leave_only_the_pick],
            max_new_tokens=max_length,
            eos_token_id=self.stop_tokens,
            pad_token_id=self.stop_tokens[0],
            synced_gpus=False,
        )
        return torch.stack(tokens, dim=1), torch.stack(log_probs, dim=1)

    def _outputs(self, photos: Sequence[Photo], tokens: Tensor) -> tuple[Tensor, Tensor]:
        positions = tokens.shape[1] + 1
        if self._known_head is None:
            table = self._forward(photos, tokens)
        else:
            with inputs_of(self.stock.get_output_embeddings()) as hidden:
                self._forward(photos, tokens)
            table = hidden[0]
        rows = torch.arange(len(tokens) * positions, device=self.device).view(-1, positions)
        return table[:, -positions:].flatten(0, 1), rows

    @property
    def _head(self) -> Callable[[Tensor], Tensor]:
        return self._known_head or (lambda logits: logits)

    @cached_property
    @torch.no_grad()
    def _known_head(self) -> Callable[[Tensor], Tensor] | None:
        """What makes this model's logits of its hidden states, or None if that is neither of the usual two ways."""
        linear = self.stock.get_output_embeddings()
        cap: Any = getattr(self.stock.config.get_text_config(decoder=True), "final_logit_softcapping", None)
        with inputs_of(linear) as hidden:
            logits = self._forward(_PROBES[:1], torch.empty(1, 0, dtype=torch.long, device=self.device))

        def soft_capped(states: Tensor) -> Tensor:
            return cap * (linear(states) / cap).tanh()

        heads = [soft_capped, linear] if cap else [linear]
        for head in heads:
            if head(hidden[0][:, -1:]).float().allclose(logits.float(), atol=1e-5):
                return head
        return None

    def _forward(self, photos: Sequence[Photo], tokens: Tensor) -> Tensor:
        """The stock model's logits, which end with those after the prompt and after each of `tokens`."""
        inputs = self._inputs(photos, len(tokens) // len(photos))
        tokens_key = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
        inputs[tokens_key] = torch.cat([inputs[tokens_key], tokens], dim=1)
        if tokens_key == "input_ids":
            # PaliGemma's type 0 is a prefix that attends both ways. For other models it is plain text.
            types = {"token_type_ids": int(self.stock.config.model_type == "paligemma"), "mm_token_type_ids": 0}
            for name, value in (types | {"attention_mask": 1}).items():
                if name in inputs:
                    inputs[name] = F.pad(inputs[name], (0, tokens.shape[1]), value=value)
        if "logits_to_keep" in inspect.signature(type(self.stock).forward).parameters:
            inputs["logits_to_keep"] = tokens.shape[1] + 1
        return self.stock(**inputs, use_cache=False).logits

    def _inputs(self, photos: Sequence[Photo], copies: int) -> dict[str, Any]:
        pictures = []
        for photo in photos:
            pictures += [photo.open()] * copies
        batch = captioner_inputs(self.stock, self.processor, pictures, self.prompt, self.image_splitting)
        inputs = dict(batch.to(self.device, self.stock.dtype))
        if self.stock.config.is_encoder_decoder:
            settings = self.stock.generation_config
            opening = settings.decoder_start_token_id, settings.forced_bos_token_id
            start = [token for token in opening if token is not None]
            inputs["decoder_input_ids"] = torch.tensor([start] * len(pictures), device=self.device)
        return inputs
