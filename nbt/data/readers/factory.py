"""Reading annotations with the reader for their format."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nbt.data.annotations import ImageAnnotation
from nbt.data.matching import NoMatchError
from nbt.data.readers.coco import add_instances, find_instances, read_json_annotations
from nbt.data.readers.directory import read_directory
from nbt.data.readers.entities import add_entities, find_entities
from nbt.data.readers.flickr8k import apply_split_lists
from nbt.data.readers.table import read_caption_table
from nbt.errors import NbtError, format_truncated_list

logger = logging.getLogger(__name__)


def read_annotations(
    paths: Sequence[Path], images: Path | None = None, instances: Sequence[Path] = (), entities: Path | None = None
) -> list[ImageAnnotation]:
    """Read annotations and their ground-truth boxes.

    Args:
        paths: annotation files, directories or feature stores.
        images: the image directory, needed for the boxes in a table. Defaults to the directory of each path.
        instances: COCO instances or CVAT XML files. Defaults to the instances files next to `paths`.
        entities: the Flickr30k Entities directory. Defaults to the one next to `paths`.
    """
    annotations = []
    for path in paths:
        annotations += _read_source(path, images or get_image_directory(path))
    id_counts = Counter(annotation.id for annotation in annotations)
    repeated_ids = [image_id for image_id, count in id_counts.items() if count > 1]
    if repeated_ids:
        raise NbtError(
            f"{', '.join(map(str, paths))}: the image IDs {format_truncated_list(repeated_ids)} occur more than once; "
            "give each image its own ID"
        )
    for path in instances or find_instances(paths):
        with _skip_unrelated_source(path, is_requested=bool(instances)):
            annotations = add_instances(annotations, path)
    entities_directory = entities or find_entities(paths)
    if entities_directory:
        with _skip_unrelated_source(entities_directory, is_requested=bool(entities)):
            annotations = add_entities(annotations, entities_directory)
    return annotations


def get_image_directory(annotation_path: Path) -> Path:
    """Return the default image directory of an annotation file or directory."""
    return annotation_path if annotation_path.is_dir() else annotation_path.parent


@contextmanager
def _skip_unrelated_source(path: Path, is_requested: bool) -> Iterator[None]:
    """Suppress NoMatchError for boxes that were only discovered next to the annotations, not requested."""
    try:
        yield
    except NoMatchError:
        if is_requested:
            raise
        logger.warning("%s: has none of the annotated images; skipping it", path)


def _read_source(path: Path, image_directory: Path) -> list[ImageAnnotation]:
    suffix = path.suffix.lower()
    if path.is_dir():
        return read_directory(path, image_directory)
    if suffix in {".h5", ".hdf5"}:
        from nbt.data.store import FeatureStore

        with FeatureStore(path) as store:
            return store.records
    if suffix == ".json":
        return read_json_annotations(path, image_directory)
    return apply_split_lists(read_caption_table(path, image_directory), path.parent)
