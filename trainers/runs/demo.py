"""What `recipes/ppo_blip.py` does when it is given no data: a short run on scikit-image's sample photos."""

from importlib.resources import files
from pathlib import Path

from vqar_reward.data.images import Photo
from vqar_reward.data.photo_sets import Example

PHOTOS = Path(str(files("skimage"))) / "data"
RATINGS = Path(__file__).with_name("demo_ratings.csv")
NOTICE = (
    "This is the demo: it tunes on 8 of scikit-image's sample photos and captions 4 others. "
    "Pass --dataset_name to use your own."
)
# Every rollout holds all eight photos, so that the reward curve is free of the noise of changing photos.
SETTINGS = {
    "output_dir": "runs/demo",
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 24,
    "max_steps": 24,
    "max_minutes": 6.0,
    "logging_steps": 2,
    "eval_steps": 8,
}
PRETRAINED_SETTINGS = {"use_peft": True, "learning_rate": 3e-4}

_TRAIN = "astronaut.png camera.png chelsea.png coffee.png coins.png horse.png hubble_deep_field.jpg rocket.jpg"
_UNSEEN = "motorcycle_left.png moon.png brick.png grass.png"


def load_photos() -> tuple[list[Example], list[Example]]:
    """The photos to train on, and the unseen ones."""
    return _examples(_TRAIN), _examples(_UNSEEN)


def _examples(names: str) -> list[Example]:
    return [Example(Photo(PHOTOS / name), []) for name in names.split()]
