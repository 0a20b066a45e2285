"""The append-only log from which an interrupted caption job resumes."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from more_itertools import peekable

from nbt import Caption


def get_file_signature(path: str | Path) -> list[int] | None:
    """Return the size, mtime and ctime of `path`, which change with its content, or None if it is inaccessible."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class _IndexEntry(NamedTuple):
    offset: int  # of the entry's line in the log, in bytes
    start_time_ns: int  # of the run that wrote the entry


class ResumeLog:
    """A JSON Lines file with one entry per captioned image. Only the entries' offsets are held in memory.

    Each entry carries the digest of its job's settings and the signature of its image. A run with other settings
    therefore appends to the same file and invalidates nothing. The file is created with the first entry.

    Args:
        path: the log file. The caller holds the lock of the output that it belongs to.
        settings_digest: identifies everything but the image that determines a caption.
        image_paths: the images of the job, in output order.
    """

    def __init__(self, path: Path, settings_digest: str, image_paths: Sequence[str]) -> None:
        self.path = path
        self.has_other_jobs = False
        self._settings_digest = settings_digest
        self._image_paths = image_paths
        self._start_time_ns = time.time_ns()
        # Taken before any image is read, so that an image that changes during the run is captioned again.
        self._signatures = {image_path: get_file_signature(image_path) for image_path in image_paths}
        self._index: dict[str, _IndexEntry] = {}
        self._ends_with_newline = True
        self._read_index()
        self._resumed_paths = frozenset(self._index)

    @property
    def pending_paths(self) -> list[str]:
        """The images that no earlier run has captioned, in output order."""
        return [image_path for image_path in self._image_paths if image_path not in self._resumed_paths]

    def is_drawn(self, image_path: str, drawing_path: Path) -> bool:
        """Return whether an earlier run of this job wrote `drawing_path` for the current content of `image_path`."""
        if self.has_other_jobs or image_path not in self._resumed_paths or not drawing_path.is_file():
            return False
        return drawing_path.stat().st_mtime_ns > self._index[image_path].start_time_ns

    def resume_captions(
        self, generate_captions: Callable[[Sequence[str]], Iterator[Caption]], details: bool
    ) -> Iterator[Caption]:
        """Yield the captions in output order: from the log where possible, otherwise generated and logged.

        Args:
            generate_captions: yields the captions of the given images in order, and omits images that fail.
            details: whether to log words, alternatives and regions.
        """
        new_captions = peekable(generate_captions(self.pending_paths))
        for image_path in self._image_paths:
            if image_path in self._resumed_paths:
                yield self._read_caption(image_path)
            elif new_captions and new_captions.peek().image == image_path:
                caption = next(new_captions)
                self._append_caption(image_path, caption, details)
                yield caption

    def read_captions(self) -> Iterator[Caption]:
        """Yield the logged captions of this job in output order."""
        for image_path in self._image_paths:
            if image_path in self._index:
                yield self._read_caption(image_path)

    def delete_file(self) -> None:
        self.path.unlink(missing_ok=True)

    def _read_index(self) -> None:
        """Index the entries that are valid for this job. Skip lines that a kill or a full disk cut short."""
        if not self.path.exists():
            return
        offset = 0
        with self.path.open("rb") as file:
            for line in file:
                with suppress(ValueError, KeyError, TypeError):
                    self._index_line(line, offset)
                offset += len(line)
                self._ends_with_newline = line.endswith(b"\n")

    def _index_line(self, line: bytes, offset: int) -> None:
        entry = json.loads(line)
        image_path = entry["record"]["image"]
        if entry["settings"] != self._settings_digest:
            self.has_other_jobs = True
        elif entry["signature"] == self._signatures.get(image_path, ()):
            self._index[image_path] = _IndexEntry(offset, entry["start_time_ns"])

    def _read_caption(self, image_path: str) -> Caption:
        with self.path.open("rb") as file:
            file.seek(self._index[image_path].offset)
            return Caption.from_dict(json.loads(file.readline())["record"])

    def _append_caption(self, image_path: str, caption: Caption, details: bool) -> None:
        entry = {
            "settings": self._settings_digest,
            "start_time_ns": self._start_time_ns,
            "signature": self._signatures[image_path],
            "record": caption.to_dict(details),
        }
        with self.path.open("ab") as file:
            if not self._ends_with_newline:
                file.write(b"\n")
            offset = file.tell()
            file.write(f"{json.dumps(entry)}\n".encode())
        self._ends_with_newline = True
        self._index[image_path] = _IndexEntry(offset, self._start_time_ns)
