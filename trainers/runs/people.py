"""Which photos show a person, according to DETR (Carion et al., 2020)."""

import torch
from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessorPil, ResNetConfig

from vqar_reward.data.images import Photo
from vqar_reward.errors import InputError, loading
from vqar_reward.runtime import PLAIN_KERNELS

DETECTOR = "facebook/detr-resnet-50"
THRESHOLD = 0.3  # Low, since keeping a photo of a person is worse than losing one of a dog.

# The checkpoint names its ResNet's weights as timm does. These names let transformers' own ResNet take them, which
# spares users timm and torchvision.
_STEM = (r"\.model\.")
_BLOCK = (r"\.layer{}\.(\d+)\.")
_FROM_TIMM = {
    rf"{_STEM}conv1\.": ".model.embedder.embedder.convolution.",
    rf"{_STEM}bn1\.": ".model.embedder.embedder.normalization.",
} | {
    rf"{_BLOCK.format(stage + 1)}{old}\.": rf".encoder.stages.{stage}.layers.\1.{new}."
    for stage in range(4)
    for old, new in {
        **{f"conv{n + 1}": f"layer.{n}.convolution" for n in range(3)},
        **{f"bn{n + 1}": f"layer.{n}.normalization" for n in range(3)},
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }.items()
}


class PersonDetector:
    def __init__(self, device: torch.device) -> None:
        with loading("person detector", DETECTOR):
            config = DetrConfig.from_pretrained(DETECTOR)
            config.backbone_config = ResNetConfig(out_features=["stage4"])
            model, found = DetrForObjectDetection.from_pretrained(
                DETECTOR, config=config, key_mapping=_FROM_TIMM, output_loading_info=True, **PLAIN_KERNELS
            )
            self._processor = DetrImageProcessorPil.from_pretrained(DETECTOR)
        if missing := found["missing_keys"]:
            raise InputError(f"{DETECTOR} lacks {min(missing)}, so it would miss people. Upgrade vqar-reward.")
        self._model = (model.to(device))
        self._person = (config.label2id["person"])

    @torch.no_grad()
    def confidence(self, photo: Photo) -> float:
        """Of the likeliest person in the photo."""
        inputs = self._processor(photo.open(), return_tensors="pt").to(self._model.device)
        return self._model(**inputs).logits.softmax(-1)[..., self._person].max().item()

    def __call__(self, photo: Photo) -> bool:
        return self.confidence(photo) >= THRESHOLD
