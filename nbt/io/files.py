"""Reading text and JSON files within a size limit, and writing files atomically with one writer at a time."""

import glob
import json
import logging
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbt.errors import NbtError

logger = logging.getLogger(__name__)

# Above the largest public annotation files: COCO 0.5 GB, LVIS 1.1 GB and Open Images 2.3 GB.
MAX_TEXT_FILE_BYTES = 2_500_000_000

# In order of preference. UTF-16 and UTF-32 need a byte order mark, which Excel and Notepad write.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
# charset-normalizer's measure of garbled text. Another code page, such as Cyrillic, decodes as cp1252 but exceeds this.
_MAX_CP1252_CHAOS = 0.5
_TEMPORARY_TAG_LENGTH = 8


def read_text(path: Path, remedy: str = "check the path") -> str:
    """Return the text of `path` with LF line endings. `remedy` ends the error for a file that cannot be opened."""
    from charset_normalizer import from_bytes

    # An infinite threshold lists every encoding that decodes the bytes, so valid UTF-8 is never read as cp1252.
    matches = from_bytes(_read_bytes(path, remedy), cp_isolation=_ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or (match.encoding == "cp1252" and match.chaos > _MAX_CP1252_CHAOS):
        raise NbtError(f"{path}: is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    if match.encoding == "cp1252":
        logger.info("%s: is not UTF-8; reading it as Windows-1252", path)
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def read_ids(path: Path) -> frozenset[str]:
    """Return the image IDs in `path`: one per line, which may contain spaces.

    A line is a list of IDs if its words, separated by white space, commas or semicolons, all have a file extension,
    or all have a digit and no extension.
    """
    image_ids: set[str] = set()
    for line in read_text(path).split("\n"):
        words = re.findall(r'[^\s,;"]+', line)
        is_name_list = all("." in word for word in words)
        is_number_list = "." not in line and all(re.search(r"\d", word) for word in words)
        image_ids.update(words if is_name_list or is_number_list else [line.strip(' \t,;"')])
    return frozenset(image_ids)


@contextmanager
def open_json(path: Path, kind: str, object_hook: Callable[[Any], Any] | None = None) -> Iterator[Any]:
    """Yield the JSON document in `path`, and convert errors in the block as `wrap_parse_errors` does.

    `kind` describes the expected file in error messages, such as "a COCO instances file".
    """
    with wrap_parse_errors(str(path), f"expected {kind}"):
        yield json.loads(read_text(path, f"expected the path of {kind}"), object_hook=object_hook)


@contextmanager
def wrap_parse_errors(location: str, remedy: str) -> Iterator[None]:
    """Convert the exceptions that malformed input causes to an NbtError that names `location` and `remedy`."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise NbtError(f"{location}: not valid JSON ({error}); {remedy}") from error
    except RecursionError as error:
        raise NbtError(f"{location}: the content is nested too deeply; {remedy}") from error
    except KeyError as error:
        raise NbtError(f"{location}: an entry lacks {error}; {remedy}") from error
    except ValueError as error:
        raise NbtError(f"{location}: {error}; {remedy}") from error
    except (TypeError, IndexError, AttributeError, ArithmeticError) as error:
        raise NbtError(f"{location}: unexpected content ({error}); {remedy}") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, synced to disk, if the block succeeds.

    A symbolic link is followed, and an existing file keeps its permissions. A device or a pipe cannot be replaced, so
    it is yielded itself.
    """
    if _is_stream(path):
        yield path
        return
    target_path = _resolve_output_path(path)
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex[:_TEMPORARY_TAG_LENGTH]}.{target_path.name}")
    try:
        yield temporary_path
        _sync_path(temporary_path, os.O_RDWR)
        with suppress(OSError):  # The target may be new, and some file systems have no permissions.
            shutil.copymode(target_path, temporary_path)
        temporary_path.replace(target_path)
        with suppress(OSError):  # Windows and some network file systems cannot sync a directory.
            _sync_path(target_path.parent, os.O_RDONLY)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold the exclusive right to write `path`, a file or a directory, or raise NbtError if another writer holds it.

    The lock is a marker file next to `path`, so it needs no `flock`. It is removed on exit, and the marker of a killed
    process on the same host is reclaimed, along with the temporary files that `write_atomically(path)` left.
    """
    from filelock import SoftFileLock, Timeout

    if _is_stream(path):
        yield
        return
    target_path = _resolve_output_path(path)
    lock_path = target_path.with_name(f".{target_path.name}.lock")
    try:
        lock = SoftFileLock(lock_path).acquire(timeout=0.2)  # Reclaiming a stale marker can take a second attempt.
    except Timeout as error:
        raise NbtError(
            f"{path}: another process is writing it; wait for that process, use another output path, "
            f"or delete {lock_path} if the process has ended"
        ) from error
    with lock:
        tag_pattern = "[0-9a-f]" * _TEMPORARY_TAG_LENGTH
        for stale_path in target_path.parent.glob(f".{tag_pattern}.{glob.escape(target_path.name)}"):
            stale_path.unlink()
        yield


def _read_bytes(path: Path, remedy: str) -> bytes:
    try:
        with path.open("rb") as file:
            if path.stat().st_size <= MAX_TEXT_FILE_BYTES:
                content = file.read(MAX_TEXT_FILE_BYTES + 1 if _is_stream(path) else -1)
                if len(content) <= MAX_TEXT_FILE_BYTES:
                    return content
    except OSError as error:
        raise NbtError(f"{path}: {error.strerror}; {remedy}") from error
    raise NbtError(f"{path}: exceeds the limit of {MAX_TEXT_FILE_BYTES / 1e9:g} GB; split it into several files")


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def _resolve_output_path(path: Path) -> Path:
    """Return `path` with its symbolic links resolved, after creating its parent directory."""
    target_path = Path(os.path.realpath(path))
    target_path.parent.mkdir(parents=True, exist_ok=True)
    return target_path


def _sync_path(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
