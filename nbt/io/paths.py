"""Finding image files in directories, and deciding whether two paths name the same image."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from nbt.errors import NbtError
from nbt.io.images import ImageSource, get_source_name

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
DRAWING_SUFFIX = ".boxes.jpg"

_IGNORED_PREFIXES = (".", "@eaDir", "$RECYCLE.BIN")  # hidden files, Synology thumbnails, the Windows recycle bin
_MAX_MATCHED_DEPTH = 32  # path components; keeps the size of an index linear in the length of its paths
_CAPTION_NUMBER = re.compile(r"#\d+$")  # Flickr8k's token file writes "dog.jpg#0".
_LABEL_STUDIO_LOCAL_PREFIX = "/data/local-files/?d="
_LABEL_STUDIO_UPLOAD = re.compile(r"/data/upload/\d+/([0-9a-f]{8}-(.+))")

PathParts = tuple[str, ...]


class PathIndex:
    """A set of image paths, searchable by a path that may be longer or shorter, or lack the extension.

    Two paths name the same image if the components of one are a suffix of the components of the other.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths_by_parts: dict[PathParts, list[str]] = defaultdict(list)
        self._paths_by_suffix: dict[PathParts, list[str]] = defaultdict(list)
        for path in paths:
            for parts in map(split_path, _list_aliases(path)):
                self._paths_by_parts[parts].append(path)
                for suffix in _list_suffixes(parts):
                    self._paths_by_suffix[suffix].append(path)

    def find_paths(self, name: str) -> list[str]:
        """Return the paths that match `name` best. More than one means that `name` is ambiguous."""
        for parts in map(split_path, _list_aliases(name)):
            paths = self._paths_by_parts.get(parts) or self._paths_by_suffix.get(parts)
            if paths:
                return [name] if name in paths else paths
            for suffix in _list_suffixes(parts):
                if suffix in self._paths_by_parts:
                    return self._paths_by_parts[suffix]
        return []


def find_files(directory: str | Path) -> Iterator[str]:
    """Yield the files under `directory` in name order, except hidden files, pipes and linked directories."""

    def warn_unreadable(error: OSError) -> None:
        logger.warning("%s: %s; skipping this directory", error.filename, error.strerror)

    for parent, subdirectories, file_names in os.walk(directory, onerror=warn_unreadable):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(_IGNORED_PREFIXES))
        for name in sorted(file_names):
            path = os.path.join(parent, name)
            # A broken link is kept, so that reading it reports an error.
            if not name.startswith(_IGNORED_PREFIXES) and (os.path.isfile(path) or not os.path.exists(path)):
                yield path


def find_images(directory: str | Path) -> Iterator[str]:
    """Yield the image files under `directory` in name order, except the drawings that nbt wrote."""
    return (path for path in find_files(directory) if has_image_suffix(path) and not path.endswith(DRAWING_SUFFIX))


def expand_directory[Source: ImageSource](source: Source) -> list[Source | str]:
    """Return the images under `source` if it is a directory, and `[source]` otherwise."""
    name = get_source_name(source)
    if name is None or not os.path.isdir(name):
        return [source]
    image_paths: list[Source | str] = list(find_images(name))
    if not image_paths:
        raise NbtError(f"{name}: the directory contains no images; expected {', '.join(sorted(IMAGE_SUFFIXES))} files")
    return image_paths


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def split_path(name: str) -> PathParts:
    """Return the components of `name`, normalized for letter case, separators and Unicode composition."""
    normalized = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return tuple(part for part in normalized.split("/") if part not in {"", "."})


def normalize_image_id(value: object) -> str:
    """Return an ID from a JSON file as text, so that 42, 42.0 and "42" are equal."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    raise ValueError(f"the ID {value!r:.80} is not an integer or a string")


def normalize_file_name(value: object) -> str:
    """Return a table's reference to an image as a path with forward slashes."""
    name = _CAPTION_NUMBER.sub("", normalize_image_id(value))
    if name.startswith(_LABEL_STUDIO_LOCAL_PREFIX):
        name = unquote(name.removeprefix(_LABEL_STUDIO_LOCAL_PREFIX))
    return name.replace("\\", "/").removeprefix("./")


def _list_aliases(name: str) -> tuple[str, ...]:
    """Return `name` alone, or for a Label Studio upload its file name with and without the random prefix."""
    upload = _LABEL_STUDIO_UPLOAD.fullmatch(name)
    return upload.groups() if upload else (name,)


def _list_suffixes(parts: PathParts) -> list[PathParts]:
    """Return every suffix of `parts` from the longest, each with and without an image extension."""
    suffixes = []
    for start in range(max(len(parts) - _MAX_MATCHED_DEPTH, 0), len(parts)):
        suffixes.append(parts[start:])
        if has_image_suffix(parts[-1]):
            suffixes.append((*parts[start:-1], parts[-1].rpartition(".")[0]))
    return suffixes
