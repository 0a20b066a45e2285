"""Reporting a run's progress on the terminal and to TensorBoard."""

import logging
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary
from tqdm import tqdm

from nbt.training.run_directory import TrainingProgress
from nbt.training.task import ValidationResult

logger = logging.getLogger(__name__)

_LOSS_WINDOW_STEPS = 50


class TrainingMonitor:
    """A progress bar and a TensorBoard event file in `directory`.

    Events are written synchronously. `SummaryWriter` writes in a thread, which prints a traceback on a full disk.
    """

    def __init__(self, directory: Path, progress: TrainingProgress, total_steps: int) -> None:
        if progress.step:
            logger.info("Resuming after step %d", progress.step)
        self._progress = progress
        directory.mkdir(exist_ok=True)
        self._writer = RecordWriter((directory / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self._write_event(0, file_version="brain.Event:2")
        # This makes TensorBoard discard what an interrupted run logged after its last checkpoint.
        self._write_event(progress.step + 1, session_log=SessionLog(status=SessionLog.START))
        self._progress_bar = tqdm(initial=progress.step, total=total_steps, unit="step", smoothing=0.01, mininterval=1)

    def log_step(self, learning_rate: float) -> None:
        """Report the step that was last added to the progress."""
        losses = self._progress.losses
        self._write_summary(summary.scalar("train/loss", losses[-1]))
        self._write_summary(summary.scalar("train/learning_rate", learning_rate))
        self._progress_bar.set_postfix(loss=f"{fmean(losses[-_LOSS_WINDOW_STEPS:]):.3f}", refresh=False)
        self._progress_bar.update()

    def log_validation(self, result: ValidationResult, selection_metric: str) -> None:
        score = result.scores[selection_metric]
        logger.info(
            "Step %d: val %s %.1f on %d images", self._progress.step, selection_metric, score, result.image_count
        )
        for name, value in result.scores.items():
            if value is not None:
                self._write_summary(summary.scalar(f"val/{name}", value))
        # TensorBoard renders Markdown, so the outputs are indented as a code block.
        code_block = "\n".join("    " + " ".join(output.split()) for output in result.sample_outputs)
        self._write_summary(summary.text("val/captions", code_block))

    def close(self) -> None:
        self._progress_bar.close()
        self._writer.close()

    def _write_summary(self, value: Any) -> None:
        self._write_event(self._progress.step, summary=value)

    def _write_event(self, step: int, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), step=step, **fields).SerializeToString())
        self._writer.flush()
