"""A file for each photo that an output names, since people rate and label only photos that are files."""

from pathlib import Path

from vqar_reward.data.images import Photo
from vqar_reward.files import whole_file

COPIED_PHOTOS = "copied-photos"


def file_of(photo: Photo, output: Path) -> str:
    """A photo in a shard or a dataset is copied out, under the name by which splits and labels know it.

    No copy is ever removed or replaced, since labels made from an earlier run may still name it.
    """
    path = Path(photo.name)
    if not path.is_file():
        path = output / COPIED_PHOTOS / photo.key / path.name
        if not path.exists():
            with whole_file(path) as draft:
                draft.write_bytes(photo.content())
    return str(path.absolute())
