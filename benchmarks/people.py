"""How often `--no_people` misses a person, against COCO's own object labels.

python benchmarks/people.py data/coco/annotations/instances_train2017.json data/coco/train2017
"""

import argparse
from pathlib import Path

from scipy.stats import binomtest
from tqdm.auto import tqdm

from vqar_reward.data.images import Photo
from vqar_reward.data.objects import load_objects
from vqar_reward.runtime import choose_device
from vqar_trainers.runs.people import PersonDetector


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("instances", type=Path)
    parser.add_argument("photos", type=Path)
    args = parser.parse_args()

    objects = load_objects(args.instances)[0]
    shows_person = PersonDetector(choose_device(None))
    detected = {name: shows_person(Photo(args.photos / name)) for name in tqdm(objects)}
    for title, present in (("Photos with people that were kept", True), ("Photos without that were left out", False)):
        wrong = [detected[name] != present for name in objects if ("person" in objects[name]) == present]
        low, high = binomtest(sum(wrong), len(wrong)).proportion_ci()
        print(f"{title}: {sum(wrong)} of {len(wrong)}, 95% interval {low:.0%} to {high:.0%}")


if __name__ == "__main__":
    main()
