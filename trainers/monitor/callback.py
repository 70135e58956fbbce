"""Watch a reward, and the captions that it teaches, throughout any `Trainer` run."""

import copy
import json
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from scipy.special import expit
from tqdm.auto import tqdm
from transformers import Trainer, TrainerCallback

from vqar_reward.data.images import ImageLike, Photo
from vqar_reward.data.photo_sets import Example
from vqar_reward.data.ratings import load_split
from vqar_reward.data.tables import is_table, read_rows
from vqar_reward.errors import InputError
from vqar_reward.evaluation.annotations import Annotations
from vqar_reward.evaluation.heldout import without_photos
from vqar_reward.scorers.claim_verifier import as_verifier
from vqar_reward.scorers.scorer import Scorer
from vqar_reward.scorers.second_siglip import SECOND_SIGLIP, SecondSiglip
from vqar_reward.stats import metrics
from vqar_reward.stats.intervals import ratio
from vqar_reward.text.caption_style import main_style
from vqar_reward.text.cider import cider
from vqar_reward.text.health import without_cut_ending
from vqar_trainers.captioners import Captioner, adapt
from vqar_trainers.core.publishing import push_model_only, save_model
from vqar_trainers.core.safeguards import failing_together
from vqar_trainers.core.trainer import greedy_captions
from vqar_trainers.monitor import alarm, figures
from vqar_trainers.monitor.figures import Pair
from vqar_trainers.monitor.run_log import RunLog
from vqar_trainers.monitor.run_report import AboutRun, write_run_report
from vqar_trainers.monitor.tone import Tone

logger = logging.getLogger(__name__)

_RECORD = "figures.json"  # in best/: the step and the figures of the captioner that it holds
_UNTRACKED = "No held-out ratings were given, so the reward's rho and calibration are not tracked."
_MODEL_LABELLED = "The held-out ratings are model-labelled, so rho and calibration say little about people."
_UNWATCHED = f"With fewer than {alarm.MIN_PHOTOS} unseen photos there is no alarm, and no best checkpoint is kept."


class RewardMonitor(TrainerCallback):
    """Log the reward's held-out rho and calibration, watch captions of unseen photos, and warn if they degenerate.

        RewardMonitor(reward, heldout_ratings="ratings.csv", probe_photos=unseen).attach(trainer)

    Figures go through `trainer.log`, so to every logger. The run's output folder gets `metrics.jsonl`,
    `samples.jsonl`, `report.html`, and in `best/` the captioner with no alarm whose captions are the most specific,
    or the best by the grade of `witness`. The reward has no say in that.

    Args:
        heldout_ratings: A ratings table, or a Flickr8k folder, whose test split is used. A `labeller` of "model"
            marks ratings that no person gave.
        probe_photos: Photos that are not trained on. `Example`s with reference captions add CIDEr.
        every: Steps between measurements. By default `eval_steps`, or else a tenth of the run.
        images: The folder that photo names in `heldout_ratings` are relative to.
        prompt: The captioner's prompt, where the trainer's arguments do not hold it.
        instances: A COCO instances file that lists the probe photos' objects, to add CHAIR and object recall.
        judge: The SigLIP that measures how specific the captions are, for the alarm and for `best/`.
        witness: A judge that counts the captions' true and false claims and facts. By default the reward, if it can.
        keep_best: Whether to write `best/`. Without it that SigLIP is not loaded.
        stop_on_alarm: End the run at the first alarm.
        sentiment_model: Adds the share of strong sentiment among sampled captions of the probe photos.
        embedding_model: A BERT, which adds their variability.
        training_photos: A few photos that are trained on, whose captions the report shows too.
        notices: Sentences to show at the start of the run and at the top of the report.
    """

    def __init__(
        self,
        reward: Scorer,
        heldout_ratings: str | Path | None = None,
        probe_photos: Sequence[ImageLike | Example] = (),
        *,
        every: int | None = None,
        images: str | Path | None = None,
        prompt: str | None = None,
        instances: str | Path | None = None,
        judge: str = SECOND_SIGLIP,
        witness: Scorer | None = None,
        keep_best: bool = True,
        stop_on_alarm: bool = False,
        sentiment_model: str | None = None,
        embedding_model: str | None = None,
        training_photos: Sequence[Example] = (),
        notices: Sequence[str] = (),
    ) -> None:
        self._reward = reward
        self._every = every
        self._prompt = prompt
        self._style: str | None = None  # The first captions settle it, as they do for the reward in training.
        self._notices = []
        self._caveats = list(notices)  # The report opens with these, and ends with the other notices.
        probes = [probe if isinstance(probe, Example) else Example(Photo.of(probe), []) for probe in probe_photos]
        self._photos = [example.photo for example in probes]
        for photo in self._photos:
            photo.open()  # Fail now, on every process, rather than on one in the middle of the run.
        references = [example.captions for example in probes]
        self._references = references if len(probes) > 1 and all(references) else None
        self._training_photos = [example.photo for example in training_photos]
        references_by_name = None
        if instances and self._references:
            references_by_name = {Path(example.photo.name).name: example.captions for example in probes}
        self._annotations = Annotations(instances, references_by_name)
        self._annotations.check([photo.name for photo in self._photos])
        self._notices += self._annotations.notices
        if (sentiment_model or embedding_model) and not probes:
            raise InputError("Sentiment and variability are measured on unseen photos, and there are none. Add some.")
        self._tone_models = (sentiment_model, embedding_model) if sentiment_model or embedding_model else None

        self._watching = len(probes) >= alarm.MIN_PHOTOS
        self._stop_on_alarm = stop_on_alarm
        if not self._watching:
            if stop_on_alarm:
                raise InputError(f"The alarm needs {alarm.MIN_PHOTOS} unseen photos and has {len(probes)}. Add more.")
            self._notices.append(_UNWATCHED)
        counter = witness or (reward if reward.checks_truth else None)
        self._counter = as_verifier(counter).by_claims() if counter else None
        self._witness = witness.description if witness else None
        best_by = f"eval_{self._counter.kind}" if witness and self._counter else "eval_specificity"
        self._best_by = best_by if keep_best and self._watching else None
        self._judge_name = judge if self._best_by else None
        if self._counter:
            whose = self._witness or "the reward itself, which a captioner can learn to fool"
            self._notices.append(f"True and false claims are counted by {whose}.")
        if self._judge_name:
            self._notices.append(f"{judge} measures how specific the captions are.")

        self._heldout = None
        self._bins: metrics.Bins | None = None
        self._trainer: Any = None
        if heldout_ratings is None:
            self._notices.append(_UNTRACKED)
            return
        ratings = load_split(heldout_ratings, "test", images)
        if _are_model_labelled(Path(heldout_ratings)):
            self._caveats.append(_MODEL_LABELLED)
        self._heldout, left_out = without_photos(ratings, reward.calibration.trained_photos)
        if left_out:
            self._notices.append(f"{left_out} rated photos are left out, because the reward trained on them.")

    def attach(self, trainer: Trainer) -> "RewardMonitor":
        """Use this rather than `callbacks=`: a plain callback cannot reach the trainer's loggers."""
        self._trainer = trainer
        device = trainer.args.device
        self._tone = Tone(*self._tone_models, device) if self._tone_models else None
        cache = getattr(trainer.args, "feature_cache", None)
        self._judge = SecondSiglip(self._judge_name, device, cache) if self._judge_name else None
        self._captioner: Captioner | None = getattr(trainer, "captioner", None)
        if self._captioner is None and self._photos:
            processor = copy.deepcopy(trainer.processing_class)  # An adapter may change its settings.
            tiled = getattr(processor.image_processor, "do_image_splitting", False)
            self._captioner = adapt(trainer.model, processor, self._prompt, image_splitting=tiled)
        push_model_only(trainer, self._reward.description)
        trainer.add_callback(self)
        return self

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer is None:
            raise InputError("Call `monitor.attach(trainer)` instead of passing the monitor in `callbacks`.")
        self._log = RunLog(Path(args.output_dir), state) if state.is_world_process_zero else None
        if self._log:
            for notice in [*self._caveats, *self._notices]:
                logger.warning(notice)
        self._measured_at = None
        self._best_folder = Path(args.output_dir, "best")
        # A resumed run asks the folder, which may hold a later step than the trainer's history does.
        record = self._best_folder / _RECORD
        has_record = self._log and state.global_step and record.exists()
        best = json.loads(record.read_bytes()) if has_record else {}
        self._best: dict[str, float] = gather_object([best])[0]  # Only the first process has read it.
        if state.global_step == 0:
            self._measure(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        every = self._every or (state.eval_steps if args.eval_steps else math.ceil(state.max_steps / 10))
        if control.should_training_stop or state.global_step % every == 0:
            alarmed = self._measure(state)
            control.should_training_stop |= alarmed and self._stop_on_alarm
        control.should_log |= control.should_training_stop  # However short the run, it records its reward.

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if log := getattr(self, "_log", None):
            log.add_metrics(state.log_history[-1])

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._measured_at != state.global_step:
            self._measure(state)
        if self._log:
            if self._best_by in self._best:
                notice = f"best/ holds step {self._best['step']}, which had the highest {self._best_by} with no alarm."
                self._notices.append(notice)
                logger.info(notice)
            if state.global_step < state.max_steps:
                self._caveats.insert(0, f"The run was cut short, at step {state.global_step} of {state.max_steps}.")
            about = AboutRun(self._reward.description, self._witness, self._caveats, self._notices)
            write_run_report(self._log, self._photos, self._training_photos, self._bins, about)
            logger.info("The report is %s", self._log.folder / "report.html")

    def _measure(self, state: Any) -> bool:
        """Whether the alarm sounds. Every process holds the same gathered figures, so all decide alike."""
        self._measured_at = state.global_step
        written = self._shared_out(self._caption, self._photos) if self._photos else []
        captions = [pair.caption for pair in written]
        opinions = self._second_opinions(captions) | self._claim_counts(captions)
        measured = self._heldout_figures(written) | self._probe_figures(written)
        measured |= {f"eval_{name}": sum(values) / len(values) for name, values in opinions.items()}
        measured = {name: float(value) for name, value in measured.items() if math.isfinite(value)}
        start = next((entry for entry in state.log_history if "alarm" in entry), measured)
        alarms = alarm.alarms(start, measured) if self._watching else []
        if self._log and written:
            self._show(state.global_step, written, opinions, alarms)
        if self._training_photos:
            trained = self._shared_out(self._caption, self._training_photos)
            if self._log:
                self._log.add_samples(state.global_step, self._training_photos, _columns(trained), trained_on=True)
        if self._watching:
            measured["alarm"] = len(alarms)
        if measured:
            # Logging clears this, which would swallow the trainer's own entry.
            was_due = self._trainer.control.should_log
            self._trainer.log(measured)
            self._trainer.control.should_log = was_due
        if self._best_by in measured and not alarms:
            best_so_far = self._best.get(self._best_by, -math.inf)
            if measured[self._best_by] > best_so_far:
                self._best = {"step": state.global_step, **measured}
                self._save_best()
        return bool(alarms)

    def _heldout_figures(self, written: list[Pair]) -> dict[str, float]:
        if self._heldout is None:
            return {}
        pairs = list(zip(self._heldout.image, self._heldout.caption, strict=True))
        rated = self._shared_out(self._assess, pairs)
        ratings = self._heldout.rating.to_numpy()
        self._bins = metrics.reliability(figures.scores(rated), ratings)
        measured = figures.of_heldout(rated, ratings)
        if written:
            measured |= figures.of_reweighted(rated, ratings, written)
        return measured

    def _probe_figures(self, written: list[Pair]) -> dict[str, float]:
        measured = figures.of_captions(written) if written else {}
        captions = [pair.caption for pair in written]
        counts = self._annotations.measure([photo.name for photo in self._photos], captions)
        measured |= {key: ratio(counts[name]) for name, key in figures.OF_OBJECTS.items() if name in counts}
        if self._tone and self._captioner:
            rows = self._shared_out(partial(self._tone, self._trainer, self._captioner), self._photos)
            measured |= {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
        return measured

    def _second_opinions(self, captions: list[str]) -> dict[str, list[float]]:
        """On each caption, by measures that share nothing with the reward."""
        opinions = {"cider": cider(captions, self._references).tolist()} if self._references else {}
        if self._judge:
            judged = self._shared_out(self._ask_judge, list(enumerate(_as_in_training(captions))))
            opinions["judge"] = [cosine for cosine, _ in judged]
            opinions["specificity"] = [specificity for _, specificity in judged]
        return opinions

    def _claim_counts(self, captions: list[str]) -> dict[str, list[float]]:
        if not (self._counter and self._style and captions):
            return {}
        pairs = list(zip(self._photos, _as_in_training(captions), strict=True))
        rows = self._shared_out(partial(figures.count_claims, self._counter.for_training(self._style)), pairs)
        return {name: [row[name] for row in rows] for name in rows[0]}

    def _caption(self, photos: list[Photo]) -> list[Pair]:
        assert self._captioner is not None
        captions = greedy_captions(self._trainer, self._captioner, photos)
        self._style = self._style or main_style(captions)
        reward = self._reward.for_training(self._style)
        grades = reward.grades(photos, _as_in_training(captions)).tolist()
        assessed = figures.assess(reward, photos, captions)
        return [pair._replace(reward=grade) for pair, grade in zip(assessed, grades, strict=True)]

    def _assess(self, pairs: list[tuple[str, str]]) -> list[Pair]:
        return figures.assess(self._reward, [image for image, _ in pairs], [text for _, text in pairs])

    def _ask_judge(self, numbered: list[tuple[int, str]]) -> list[tuple[float, float]]:
        """The cosine and the specificity of some probe photos' captions."""
        assert self._judge is not None
        rows = [row for row, _ in numbered]
        captions = [caption for _, caption in numbered]
        cosines = self._judge.logits([self._photos[row] for row in rows], captions).tolist()
        return list(zip(cosines, self._judge.specificity(self._photos, rows, captions), strict=True))

    def _shared_out(self, work: Callable[[list], list], items: list) -> list:
        """Each process works on its own stretch of `items`, and all get every result, in order."""
        args = self._trainer.args
        size = math.ceil(len(items) / args.world_size)
        start = args.process_index * size
        with failing_together():
            results = work(items[start : start + size])
        return gather_object(results)

    def _show(self, step: int, written: list[Pair], opinions: dict[str, list[float]], alarms: list[str]) -> None:
        assert self._log is not None
        self._log.add_samples(step, self._photos, _columns(written) | opinions)
        for photo, pair in zip(self._photos[:3], written, strict=False):
            judged = f"reward {pair.reward:.2f}  score {expit(pair.logit):.2f}"
            tqdm.write(f"  step {step}  {Path(photo.name).name}  {judged}  {pair.caption!r}")
        if alarms:
            logger.warning("Alarm at step %d. %s %s", step, " ".join(alarms), alarm.ADVICE)

    def _save_best(self) -> None:
        save_model(self._trainer, self._best_folder, {_RECORD: json.dumps(self._best)})


def _are_model_labelled(ratings: Path) -> bool:
    return is_table(ratings) and any(row.get("labeller") == "model" for _, row in read_rows(ratings))


def _as_in_training(captions: list[str]) -> list[str]:
    """Without a last sentence that the token limit cut, unless it is the only one."""
    return [without_cut_ending(caption) or caption for caption in captions]


def _columns(written: list[Pair]) -> dict[str, list[Any]]:
    return {
        "caption": [pair.caption for pair in written],
        "reward": [pair.reward for pair in written],
        "score": figures.scores(written).tolist(),
    }
