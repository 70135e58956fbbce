"""Which photos show a person, according to DETR (Carion et al., 2020)."""

import torch
from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessorPil, ResNetConfig

from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, loading
from vqar_reward.runtime import PLAIN_KERNELS

DETECTOR = "facebook/detr-resnet-50"
THRESHOLD = 0.3  # Low, since keeping a photo of a person is worse than losing one of a dog.


def _names_from_timm() -> dict[str, str]:
    """Patterns that give the checkpoint's ResNet, which is named as timm names it, to transformers' own ResNet.

    That spares users timm and torchvision.
    """
    in_a_block = {
        "conv1": "layer.0.convolution",
        "conv2": "layer.1.convolution",
        "conv3": "layer.2.convolution",
        "bn1": "layer.0.normalization",
        "bn2": "layer.1.normalization",
        "bn3": "layer.2.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    names = {
        r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
        r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    }
    for stage in range(4):
        for old, new in in_a_block.items():
            names[rf"\.layer{stage + 1}\.(\d+)\.{old}\."] = rf".encoder.stages.{stage}.layers.\1.{new}."
    return names


_FROM_TIMM = _names_from_timm()


class PersonDetector:
    def __init__(self, device: torch.device) -> None:
        with loading("person detector", DETECTOR):
            config = DetrConfig.from_pretrained(DETECTOR)
            config.backbone_config = ResNetConfig(out_features=["stage4"])
            model, loading_info = DetrForObjectDetection.from_pretrained(
                DETECTOR, config=config, key_mapping=_FROM_TIMM, output_loading_info=True, **PLAIN_KERNELS
            )
            self._processor = DetrImageProcessorPil.from_pretrained(DETECTOR)
        if missing := loading_info["missing_keys"]:
            raise InputError(f"{DETECTOR} lacks {min(missing)}, so it would miss people. Upgrade vqar-reward.")
        self._model = model.to(device)
        self._person = config.label2id["person"]

    @torch.no_grad()
    def confidence(self, photo: Photo) -> float:
        """Of the likeliest person in the photo."""
        inputs = self._processor(photo.open(), return_tensors="pt").to(self._model.device)
        return self._model(**inputs).logits.softmax(-1)[..., self._person].max().item()

    def __call__(self, photo: Photo) -> bool:
        return self.confidence(photo) >= THRESHOLD
