"""`vqar-reward check`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vqar_reward.cli import options, rows
from vqar_reward.errors import InputError
from vqar_reward.files import reserve_results

if TYPE_CHECKING:
    from vqar_reward.data.images import Photo
    from vqar_reward.data.photo_sets import Example
    from vqar_reward.data.sources import Source
    from vqar_reward.evaluation.counting import Unchecked


@rows.with_source
def check(
    pairs: Annotated[str, Argument(help=f"{rows.SOURCES} With --captioner, the photos need no captions.")],
    *,
    output: Annotated[Path, Option(help="The folder for report.html, metrics.json and claims.jsonl.")],
    claims: Annotated[bool, Option(help="Count true and false claims. Without it, no reward takes part.")] = True,
    model: Annotated[
        str | None, Option(help="Who checks the claims: a strict reward, or a judge. Default: strict.")
    ] = None,
    labels: Annotated[
        Path | None, Option(help="Labels of a random part of these claims, which correct the verifier's count.")
    ] = None,
    instances: options.Instances = None,
    references: options.References = None,
    captioner: Annotated[str | None, Option(help="First caption the photos with this model.")] = None,
    prompt: Annotated[
        str | None, Option(help="A prefix for BLIP, or a chat model's message. Default: the one it was trained with.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in a caption. Default: the limit it was tuned with, or 96.")
    ] = None,
    device: options.Device = None,
    dtype: Annotated[str | None, Option(help="The models', such as float32. Default: the fastest.")] = None,
    feature_cache: Annotated[Path | None, Option(help="A folder that keeps the verifier's outputs.")] = None,
    max_failed: options.MaxFailed = 0.0,
    layout: rows.Layout,
) -> None:
    """Measure how much captions make up, by a verifier and by people's object labels and captions."""
    if captioner is None and (prompt is not None or max_new_tokens):
        raise InputError("--prompt and --max-new-tokens are for a captioner. Name one with --captioner.")
    if not claims and (model or labels):
        raise InputError("--model and --labels are for counting claims. Leave out --no-claims.")

    from vqar_reward import load_claims, load_reward
    from vqar_reward.apps.jobs.check import CAPTIONS, CLAIMS, Check, answer
    from vqar_reward.apps.jobs.coverage import Coverage, Part, count_parts
    from vqar_reward.apps.jobs.trigger_words import notify_of_trigger_word
    from vqar_reward.captioning.greedy import caption_photos
    from vqar_reward.captioning.tuning import tuning_of
    from vqar_reward.data.photo_sets import load_photo_set
    from vqar_reward.evaluation.annotations import Annotations
    from vqar_reward.report.document import show
    from vqar_reward.scorers.claim_verifier import as_verifier

    file_names = ["report.html"]
    if claims:
        file_names.append(CLAIMS)
    if captioner:
        file_names.append(CAPTIONS)
    reserve_results(output, file_names, [pairs, instances, references, labels], "metrics.json", "intervals")
    source = layout.source(pairs)
    examples = list(load_photo_set(source))
    annotations = Annotations.load(instances, references)
    notify_of_trigger_word(source)
    parts = count_parts((record, isinstance(record.image, InputError)) for record in source)
    coverage = Coverage(parts, max_failed)
    coverage.check_overwrite(output / "metrics.json")
    annotations.check([example.photo.name for example in examples])
    labelled = load_claims(labels, need_photos=False) if labels else []
    if captioner:
        photos = [example.photo for example in examples]
        for photo in photos:
            photo.check()
    else:
        photos, captions = _written(examples, pairs)

    verifier = None
    if claims:
        verifier = load_reward(
            model or "strict", device=device, feature_cache=feature_cache, **options.precision(dtype)
        )
        as_verifier(verifier).by_claims()  # It refuses a reward that cannot check claims, before any work.
    captioned = None
    if captioner:
        tunings = {captioner: tuning_of(captioner)}
        (captioned,) = caption_photos(tunings, photos, prompt, max_new_tokens, device, options.captioner_dtype(dtype))
        captions = [row["caption"] for row in captioned.rows]
    missing, unread = (0, []) if captioner else _other_rows(source)
    results = Check(pairs, photos, captions, annotations, verifier, labelled, captioned, missing, unread).write(output)
    print(*answer(results), *annotations.notices, "Brackets hold 95% intervals.", sep="\n")
    options.print_table({name: {"": show(interval)} for name, interval in results["intervals"].items()})
    print(f"The report is {output / 'report.html'}")
    coverage.note(output / "metrics.json")
    failed_later = Part(pairs, rows=0, failed=results["unchecked"] - len(unread))
    Coverage([*parts, failed_later], max_failed).conclude()


def _written(examples: list["Example"], source: str) -> tuple[list["Photo"], list[str]]:
    if not any(example.captions for example in examples):
        raise InputError(f"{source} has no captions. Name their column with --caption-column, or a --captioner.")
    pairs = [(example.photo, caption) for example in examples for caption in example.captions]
    return [photo for photo, _ in pairs], [caption for _, caption in pairs]


def _other_rows(source: "Source") -> tuple[int, list["Unchecked"]]:
    """What a photo set leaves out: how many rows have no text, and the rows that could not be read."""
    from vqar_reward.evaluation.counting import Unchecked

    missing = 0
    unread = []
    for record in source:
        if isinstance(record.image, InputError):
            unread.append(Unchecked(record.where, str(record.caption or ""), str(record.image)))
        elif not (record.caption or "").strip():
            missing += 1
    return missing, unread
