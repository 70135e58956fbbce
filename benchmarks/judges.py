"""A judge in this process, beside the strict reward and cosine, on labelled captions of COCO's test photos.

python benchmarks/judges.py data/coco/val2017 HuggingFaceTB/SmolVLM-500M-Instruct
python benchmarks/judges.py data/coco/val2017 HuggingFaceTB/SmolVLM-500M-Instruct --speed
"""

import argparse
import time
from pathlib import Path

from vqar_reward import Photo, VQARReward, load_claims, load_grades, load_reward
from vqar_reward.cli.options import print_table
from vqar_reward.data.labelled_claims import LabelledCaption
from vqar_reward.evaluation import ordering
from vqar_reward.evaluation.claim_accuracy import judged_claims
from vqar_reward.report.document import show
from vqar_reward.stats import metrics
from vqar_reward.stats.intervals import compare

LABELS = Path(__file__).parent / "labels"
FEATURES = "runs/features"


def accuracy(name: str, captions: list[LabelledCaption], images: Path) -> None:
    judge = load_reward(name, feature_cache=FEATURES)
    strict = VQARReward.from_pretrained("strict", feature_cache=FEATURES)
    labels = load_grades(LABELS / "grades" / "test-descriptions.jsonl", images)
    names = {Path(caption.photo.name).name for caption in captions}
    added = labels[labels.added.notna() & labels.image.map(lambda path: Path(path).name in names)]
    # In one call, so that each photo is read once.
    photos = [caption.photo for caption in captions] + list(map(Photo, added.image))
    judge.verdicts(photos, [caption.caption for caption in captions] + added.caption.to_list(), progress=True)

    table = judged_claims(judge, captions)
    logits = {
        "judge": table.logit.to_numpy(),
        "strict": judged_claims(strict, captions).logit.to_numpy(),
        "cosine": strict.baseline().logits(table.photo, table.text),
    }
    aucs = compare(metrics.auc, logits, table.true.to_numpy(float), table.key)
    rows = {f"AUC on {len(table)} claims": {scorer: show(aucs[scorer]) for scorer in logits}}
    scorers = {"judge": judge, "strict": strict, "cosine": strict.baseline()}
    for kind, additions in added.groupby("added"):
        pairs = ordering.from_additions(additions)
        raised = {scorer: show((ordering.leads(scorers[scorer], pairs) > 0).mean()) for scorer in scorers}
        rows[f"{kind} raises the grade, of {len(pairs)}"] = raised
    print_table(rows)


def speed(name: str, captions: list[LabelledCaption]) -> None:
    """One description for each photo, with the photo read once and then once for each claim."""
    one_each = {caption.photo.key: caption for caption in captions}.values()
    pairs = [caption.photo for caption in one_each], [caption.caption for caption in one_each]
    for shares_photos in (True, False):
        judge = load_reward(name).judge
        judge.model.shares_photos = shares_photos
        start = time.perf_counter()
        claims = sum(map(len, judge.verdicts(*pairs)))
        print(
            f"Sharing photos: {shares_photos}. {claims} claims, {claims / (time.perf_counter() - start):.2f} a second"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("judge")
    parser.add_argument("--photos", type=int, default=40)
    parser.add_argument("--speed", action="store_true", help="Time it on three photos, on an idle machine.")
    args = parser.parse_args()
    labelled = load_claims(LABELS / "paragraphs.jsonl", args.images, ["test"])
    descriptions = [caption for caption in labelled if caption.source in ("smol-start", "smol-cosine")]
    names = sorted({caption.photo.name for caption in descriptions})[: 3 if args.speed else args.photos]
    captions = [caption for caption in descriptions if caption.photo.name in names]
    if args.speed:
        speed(args.judge, [caption for caption in captions if caption.source == "smol-start"])
    else:
        accuracy(args.judge, captions, args.images)


if __name__ == "__main__":
    main()
