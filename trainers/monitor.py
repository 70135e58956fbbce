"""Watch a reward, and the captions that it teaches, throughout any `Trainer` run."""

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from scipy.special import expit
from tqdm.auto import tqdm
from transformers import Trainer, TrainerCallback

from vqar_reward.data.images import ImageLike, Photo
from vqar_reward.data.photo_sets import Example
from vqar_reward.data.ratings import load_split
from vqar_reward.data.text import words
from vqar_reward.errors import InputError
from vqar_reward.evaluation import metrics
from vqar_reward.evaluation.cider import cider
from vqar_reward.evaluation.heldout import without_photos
from vqar_reward.reward import VQARReward
from vqar_trainers.captioners import Captioner, adapt
from vqar_trainers.run_log import RunLog
from vqar_trainers.run_report import write_run_report

logger = logging.getLogger(__name__)

_UNTRACKED = "No held-out ratings were given, so the reward's rho and calibration are not tracked."


class RewardMonitor(TrainerCallback):
    """Log the reward's held-out rho, ECE and Brier score, and its opinion of captions for unseen photos.

        RewardMonitor(reward, heldout_ratings="ratings.csv", probe_photos=unseen).attach(trainer)

    Figures go through `trainer.log`, so to every logger. The run's output folder gets `metrics.jsonl`,
    `samples.jsonl` and, at the end, `report.html`.

    Args:
        heldout_ratings: A ratings table, or a Flickr8k folder, whose test split is used.
        probe_photos: Photos that are not trained on. `Example`s with reference captions add CIDEr.
        every: Steps between measurements. By default `eval_steps`, or else a tenth of the run.
        images: The folder that photo names in `heldout_ratings` are relative to.
        prompt: The captioner's prompt, where the trainer's arguments do not hold it.
        notices: Sentences to show at the start of the run and at the top of the report.
    """

    def __init__(
        self,
        reward: VQARReward,
        heldout_ratings: str | Path | None = None,
        probe_photos: Sequence[ImageLike | Example] = (),
        *,
        every: int | None = None,
        images: str | Path | None = None,
        prompt: str | None = None,
        notices: Sequence[str] = (),
    ) -> None:
        self._reward, self._every, self._prompt, self._notices = reward, every, prompt, list(notices)
        self._probes = [p if isinstance(p, Example) else Example(Photo.of(p), []) for p in probe_photos]
        for example in self._probes:
            example.photo.open()  # Fail now, on every process, rather than on one in the middle of the run.
        self._heldout = None
        self._bins: metrics.Bins | None = None
        self._trainer: Any = None
        if heldout_ratings is None:
            self._notices.append(_UNTRACKED)
            return
        ratings = load_split(heldout_ratings, "test", images)
        self._heldout, left_out = without_photos(ratings, reward.config.trained_photos)
        if left_out:
            self._notices.append(f"{left_out} rated photos are left out, because the reward trained on them.")

    def attach(self, trainer: Trainer) -> "RewardMonitor":
        """Use this rather than `callbacks=`: a plain callback cannot reach the trainer's loggers."""
        self._trainer = trainer
        self._captioner: Captioner | None = getattr(trainer, "captioner", None)
        if self._captioner is None and self._probes:
            self._captioner = adapt(trainer.model, trainer.processing_class, self._prompt)
        trainer.add_callback(self)
        return self

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer is None:
            raise InputError("Call `monitor.attach(trainer)` instead of passing the monitor in `callbacks`.")
        self._log = RunLog(Path(args.output_dir), state) if state.is_world_process_zero else None
        for notice in self._notices if self._log else ():
            logger.warning(notice)
        self._measured_at = None
        if state.global_step == 0:
            self._measure(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        every = self._every or (state.eval_steps if args.eval_steps else math.ceil(state.max_steps / 10))
        last = control.should_training_stop
        control.should_log |= last  # However short the run, it records its reward.
        if last or state.global_step % every == 0:
            self._measure(state)

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if log := getattr(self, "_log", None):
            log.add_metrics(state.log_history[-1])

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._measured_at != state.global_step:
            self._measure(state)
        if self._log:
            photos = [example.photo for example in self._probes]
            write_run_report(self._log, photos, self._bins, self._notices, self._reward.description)
            logger.info("The report is %s", self._log.folder / "report.html")

    def _measure(self, state: Any) -> None:
        figures = self._heldout_figures() | self._probe_figures(state.global_step)
        self._measured_at = state.global_step
        if figures:
            due = self._trainer.control.should_log  # Logging clears this, which would swallow the trainer's own entry.
            self._trainer.log({name: float(value) for name, value in figures.items() if np.isfinite(value)})
            self._trainer.control.should_log = due

    def _heldout_figures(self) -> dict[str, float]:
        if self._heldout is None:
            return {}
        pairs = list(zip(self._heldout.image, self._heldout.caption, strict=True))
        scores = np.array(self._shared_out(self._score, pairs))
        ratings = self._heldout.rating.to_numpy()
        self._bins = metrics.reliability(scores, ratings)
        return {f"heldout/{m.__name__}": m(scores, ratings) for m in (metrics.spearman, metrics.ece, metrics.brier)}

    def _score(self, pairs: list[tuple[str, str]]) -> list[float]:
        return self._reward.score([image for image, _ in pairs], [text for _, text in pairs], progress=True).tolist()

    def _probe_figures(self, step: int) -> dict[str, float]:
        if not self._probes:
            return {}
        photos = [example.photo for example in self._probes]
        captions, logits = zip(*self._shared_out(self._caption, photos), strict=True)
        if self._log:
            self._log.add_samples(step, photos, captions, logits)
            for photo, caption, logit in list(zip(photos, captions, logits, strict=True))[:3]:
                tqdm.write(f"  step {step}  {Path(photo.name).name}  score {expit(logit):.2f}  {caption!r}")
        figures = {
            "eval_reward": np.mean(logits),
            "eval_score": expit(logits).mean(),
            "eval_words": np.mean([len(words(caption)) for caption in captions]),
        }
        if len(photos) > 1 and all(example.captions for example in self._probes):
            figures["eval_cider"] = cider(captions, [example.captions for example in self._probes]).mean()
        return figures

    def _caption(self, photos: list[Photo]) -> list[tuple[str, float]]:
        assert self._captioner is not None
        args = self._trainer.args
        length = getattr(args, "max_completion_length", None) or 32
        with self._trainer.accelerator.autocast():
            captions = self._captioner.caption(photos, length, args.per_device_eval_batch_size)
        return list(zip(captions, self._reward.logits(photos, captions).tolist(), strict=True))

    def _shared_out(self, work: Callable[[list], list], items: list) -> list:
        """Each process works on its own stretch of `items`, and all get every result, in order."""
        args = self._trainer.args
        size = math.ceil(len(items) / args.world_size)
        return gather_object(work(items[args.process_index * size :][:size]))
