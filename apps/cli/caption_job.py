"""The job behind `nbt caption`: validation, locking, resuming, and the replacement of earlier results.

The order of its steps protects the outputs:

1. Validate the paths, the model and the steering options. Nothing is written.
2. Lock the results file and the drawing directory.
3. Caption the images. The resume log receives each caption, and a results file none.
4. Write the results file atomically from the log, and only then delete the log.

Standard output, pipes and devices hold no earlier results, so they receive each caption in step 3.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from more_itertools import consume
from tqdm import tqdm

from nbt import Caption, NbtError, __version__
from nbt.io.boxes import BoxFile
from nbt.io.files import lock_output, write_atomically
from nbt.io.paths import expand_directory, find_files
from nbt.models.header import DEFAULT_MODEL_PATH, read_extractor_config
from nbt.output.formats import OutputFormat, write_captions
from nbt.structures import ImageFeatures
from nbt.vision.detectors.from_file import FileDetector
from nbt.vision.extractor import FeatureExtractorConfig, create_extractor

from .options import check_output_path, print_message
from .resume_log import ResumeLog, get_file_signature

if TYPE_CHECKING:
    from nbt.captioner import Captioner, CaptionOptions

_RESUME_LOG_SUFFIX = ".progress"


@dataclass(frozen=True)
class CaptionSettings:
    """The options that determine an image's result. docs/captioning.md and docs/steering.md describe each."""

    model: str
    detector: str | None
    encoder: str | None
    beam: int | None
    ground_objects: bool
    mention: list[str | int]
    drop: list[int]
    avoid: list[str]
    boxes_path: Path | None
    neutral: bool
    top: int
    details: bool

    @property
    def input_paths(self) -> list[str | Path]:
        """The files, other than images, that the settings may name."""
        model_path = DEFAULT_MODEL_PATH if self.model == "default" else self.model
        return [path for path in (model_path, self.boxes_path, self.detector) if path]

    def compute_digest(self, extractor_config: FeatureExtractorConfig) -> str:
        """Return a digest that changes with the settings, the files that they name, and the version of nbt."""
        signatures = []
        for path in self.input_paths:
            file_paths = find_files(path) if os.path.isdir(path) else [path]
            signatures += [get_file_signature(file_path) for file_path in file_paths]
        description = repr((self, signatures, extractor_config, os.getcwd(), __version__))
        return hashlib.blake2b(description.encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class OutputSettings:
    """The destinations of a job. A `path` of None means standard output."""

    format: OutputFormat
    path: Path | None
    drawing_directory: Path | None

    def get_results_file(self) -> Path | None:
        """Return `path` if it is a regular or new file, or None if the results go to a stream."""
        if self.path is None or not self.path.exists():
            return self.path
        return self.path if self.path.is_file() and not _is_standard_output(self.path) else None


class CaptionJob:
    """Captions the images in `paths`, which are files or directories. One image's error never ends the job.

    Attributes:
        has_errors: whether an image could not be captioned or drawn. Each error is printed when it occurs.
    """

    def __init__(self, paths: Sequence[str], settings: CaptionSettings, output: OutputSettings, device: str) -> None:
        self.has_errors = False
        self._image_paths = [image_path for path in paths for image_path in expand_directory(path)]
        self._settings = settings
        self._output = output
        self._results_file = output.get_results_file()
        self._device = device
        self._failed_count = 0  # images without a caption

    def run(self) -> None:
        """Run the job. Raises NbtError if its settings are invalid or its results cannot be written."""
        self._check_outputs()
        options = self._build_options()
        captioner, first_features = self._load_captioner()
        captioner.caption_many([], **options)  # Validates the options against the model's vocabulary.

        def generate_captions(image_paths: Sequence[str]) -> Iterator[Caption]:
            if len(self._image_paths) == len(image_paths) == 1:
                return self._caption_features(captioner, first_features, options)
            return captioner.caption_many(image_paths, self._report_caption_error, **options)

        with self._lock_outputs():
            self._write_outputs(generate_captions, self._open_resume_log(captioner.extractor.config))

    @property
    def _has_mostly_failed(self) -> bool:
        """Whether at least half of the images failed, which indicates a wrong option rather than bad images."""
        return 2 * self._failed_count >= len(self._image_paths)

    def _check_outputs(self) -> None:
        check_output_path(self._output.path, [*self._settings.input_paths, *self._image_paths])
        if self._results_file:
            if self._results_file.exists() and not os.access(self._results_file, os.W_OK):
                raise NbtError(f"{self._results_file}: is read-only; choose another --out")
            _check_writable_directory(self._results_file.resolve().parent, "--out")
        if directory := self._output.drawing_directory:
            _check_writable_directory(directory, "--draw")
            if self._results_file and directory.resolve().is_relative_to(self._results_file.resolve()):
                raise NbtError(f"{self._results_file}: --out needs a file here and --draw a directory; change one")

    def _build_options(self) -> "CaptionOptions":
        settings = self._settings
        box_file = None
        if settings.boxes_path:
            box_file = BoxFile(settings.boxes_path)
            box_file.check_images(self._image_paths)
        return {
            "mention": settings.mention,
            "drop": settings.drop,
            "avoid": settings.avoid,
            "boxes": box_file,
            "neutral": settings.neutral,
            "top": settings.top,
        }

    def _load_captioner(self) -> tuple["Captioner", Future[ImageFeatures]]:
        """Return the captioner and the first image's features.

        The vision networks need no torch on a CPU, so they load and process the first image while torch is imported.
        """
        settings = self._settings
        extractor_config = read_extractor_config(settings.model)
        extractor = create_extractor(extractor_config, self._device, settings.detector, settings.encoder)
        if isinstance(extractor.detector, FileDetector):
            extractor.detector.box_file.check_images(self._image_paths)
        first_features = ThreadPoolExecutor(1).submit(extractor.extract, self._image_paths[0])

        from nbt.captioner import Captioner

        captioner = Captioner.from_extractor(
            extractor, settings.model, beam=settings.beam, ground_objects=settings.ground_objects
        )
        return captioner, first_features

    def _caption_features(
        self, captioner: "Captioner", features: Future[ImageFeatures], options: "CaptionOptions"
    ) -> Iterator[Caption]:
        try:
            yield captioner.caption(features.result(), **options)
        except NbtError as error:
            self._report_caption_error(error)

    @contextmanager
    def _lock_outputs(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._results_file:
                stack.enter_context(lock_output(self._results_file))
            if self._output.drawing_directory:
                stack.enter_context(lock_output(self._output.drawing_directory / _RESUME_LOG_SUFFIX))
            yield

    def _open_resume_log(self, extractor_config: FeatureExtractorConfig) -> ResumeLog | None:
        """Open the log next to the results file, or else in the drawing directory. Return None without either."""
        if self._results_file:
            target = self._results_file.resolve()
            path = target.with_name(f".{target.name}{_RESUME_LOG_SUFFIX}")
        elif self._output.drawing_directory:
            path = self._output.drawing_directory / _RESUME_LOG_SUFFIX
        else:
            return None
        resume_log = ResumeLog(path, self._settings.compute_digest(extractor_config), self._image_paths)
        image_count = len(self._image_paths)
        if resumed_count := image_count - len(resume_log.pending_paths):
            print_message(f"Resuming: {resumed_count:,} of {image_count:,} images are done")
        return resume_log

    def _write_outputs(
        self, generate_captions: Callable[[Sequence[str]], Iterator[Caption]], resume_log: ResumeLog | None
    ) -> None:
        if resume_log is None:
            self._write_stream(self._add_progress_bar(generate_captions(self._image_paths)))
            return
        captions = resume_log.resume_captions(generate_captions, self._settings.details)
        captions = self._add_progress_bar(self._save_drawings(captions, resume_log))
        if self._results_file:
            self._write_results_file(self._results_file, captions, resume_log)
        else:
            self._write_stream(captions)
        if not (self._has_mostly_failed and resume_log.has_other_jobs):
            resume_log.delete_file()

    def _save_drawings(self, captions: Iterator[Caption], resume_log: ResumeLog) -> Iterator[Caption]:
        if self._output.drawing_directory is None:
            return captions

        from nbt.output.draw import save_drawings

        directory = self._output.drawing_directory
        return save_drawings(captions, directory, self._image_paths, resume_log.is_drawn, self._report_error)

    def _add_progress_bar(self, captions: Iterator[Caption]) -> Iterator[Caption]:
        """Add a progress bar for several images, unless the results themselves appear on the terminal."""
        if len(self._image_paths) == 1 or (self._output.path is None and sys.stdout.isatty()):
            return captions
        return iter(tqdm(captions, total=len(self._image_paths), unit="image", disable=None))

    def _write_stream(self, captions: Iterable[Caption]) -> None:
        if self._output.path is None:
            write_captions(captions, self._output.format, sys.stdout, self._settings.details)
        else:
            self._write_file(captions, self._output.path, mode="a", buffering=1)

    def _write_results_file(self, path: Path, captions: Iterable[Caption], resume_log: ResumeLog) -> None:
        """Run `captions` to the end, which fills `resume_log`, and replace `path` with the logged results."""
        try:
            consume(captions)
            self._check_replacement(path)
            with write_atomically(path) as temporary_path:
                self._write_file(resume_log.read_captions(), temporary_path, mode="w")
        except OSError as error:
            raise NbtError(
                f"{path}: cannot write the results ({error.strerror or error}); "
                "check the free space and the file size limit, then run the same command to resume"
            ) from error

    def _check_replacement(self, path: Path) -> None:
        """Raise NbtError if there are no results, or too few to replace the earlier results in `path`."""
        summary = f"{self._failed_count:,} of {len(self._image_paths):,} images failed"
        if self._failed_count == len(self._image_paths):
            raise NbtError(f"{path}: not written, because {summary}; fix the errors above")
        if self._has_mostly_failed and path.exists() and path.stat().st_size > 0:
            raise NbtError(
                f"{path}: the earlier results are kept, because {summary}; fix the errors above, "
                "or delete this file and run the same command to get the captions of the other images"
            )

    def _write_file(
        self, captions: Iterable[Caption], path: Path, mode: Literal["a", "w"], buffering: int = -1
    ) -> None:
        with open(path, mode, buffering, encoding="utf-8", errors="backslashreplace") as file:
            write_captions(captions, self._output.format, file, self._settings.details)

    def _report_caption_error(self, error: NbtError) -> None:
        self._failed_count += 1
        self._report_error(error)

    def _report_error(self, error: NbtError) -> None:
        self.has_errors = True
        print_message(str(error))


def _is_standard_output(path: Path) -> bool:
    """Return whether `path` is the file that standard output is redirected to, as /dev/stdout may be."""
    return os.path.samestat(path.stat(), os.fstat(1))


def _check_writable_directory(directory: Path, flag: str) -> None:
    """Raise NbtError unless `directory` exists or can be created, and accepts new files. Creates nothing."""
    existing = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise NbtError(f"{existing}: is not a directory; choose another {flag}")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise NbtError(f"{existing}: the directory is not writable; choose another {flag}")
