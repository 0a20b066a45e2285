"""Selection of the images to score. No image of a split is omitted unless partial coverage is requested."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from nbt.data.annotations import ImageAnnotation
from nbt.data.splits import SUBSETS, Split
from nbt.errors import NbtError
from nbt.evaluation.predictions import Predictions, format_id_list, sort_ids


class CoverageError(NbtError):
    """The inputs do not cover exactly the images of the split. `Selection.partial` would score the common ones."""


@dataclass(frozen=True)
class Selection:
    subset: str | None = None  # train, val or test. The default is test, or the only subset if there is just one.
    partial: bool = False  # Whether to score the available images when the subset has more.
    min_references: int = 1


@dataclass(frozen=True)
class Benchmark:
    name: str  # Such as "robust test".
    split: Split
    size: int  # The number of ids in the subset, including those that are not scored.
    records: list[ImageAnnotation]  # The scored records.
    records_by_id: dict[str, ImageAnnotation]  # The records of every subset.

    @classmethod
    def from_records(cls, name: str, records: Sequence[ImageAnnotation]) -> "Benchmark":
        """Return the benchmark that scores all of `records`."""
        return cls(
            name,
            Split.from_annotations(records),
            len(records),
            list(records),
            {record.id: record for record in records},
        )

    def check_predictions(self, predictions: Predictions, partial: bool) -> None:
        """Raise NbtError if `predictions` lacks a scored image or, unless `partial`, has any other image."""
        scored_ids = {record.id for record in self.records}
        missing_ids = scored_ids - predictions.captions.keys()
        if missing_ids:
            raise NbtError(f"{predictions.name}: has no caption for ids {format_id_list(missing_ids)}; add them")
        extra_ids = predictions.captions.keys() - scored_ids
        if extra_ids and not partial:
            raise CoverageError(
                f"{predictions.name}: ids {format_id_list(extra_ids)} are not in the {self.name} split; "
                "select another subset, or allow partial coverage"
            )


def select_benchmark(
    records: Sequence[ImageAnnotation],
    split: Split | None,
    selection: Selection,
    available_ids: Set[str],
    source: object,
    input_kind: str,
) -> Benchmark:
    """Select the records to score.

    Args:
        records: The references, of every subset.
        split: The assignment of ids to subsets. The default is the one in `records`.
        selection: The subset, and the coverage that is required of it.
        available_ids: The ids for which `source` has an input.
        source: The results file or the store, for error messages.
        input_kind: What `source` provides, "caption" or "image", for error messages.
    """
    split = split or Split.from_annotations(records)
    name, subset_ids = _select_subset(split, selection.subset)
    records_by_id = {record.id: record for record in records}
    candidate_ids = subset_ids & records_by_id.keys() & available_ids
    excluded_ids = {key for key in candidate_ids if len(records_by_id[key].captions) < selection.min_references}

    if not selection.partial:
        remedy = "to score the rest, allow partial coverage"
        unknown_ids = subset_ids - records_by_id.keys()
        if unknown_ids:
            raise CoverageError(
                f"the {name} split has ids that the references lack: {format_id_list(unknown_ids)}; {remedy}"
            )
        missing_ids = subset_ids - available_ids
        if missing_ids:
            raise CoverageError(
                f"{source}: has no {input_kind} for ids {format_id_list(missing_ids)} of the split ({name}); {remedy}"
            )
        if excluded_ids:
            count = "no" if selection.min_references == 1 else f"fewer than {selection.min_references}"
            raise CoverageError(f"ids {format_id_list(excluded_ids)} have {count} references; {remedy}")

    scored_ids = sort_ids(candidate_ids - excluded_ids)
    if not scored_ids:
        raise NbtError(
            f"{source}: has no {input_kind} for any id of the split ({name}) with at least "
            f"{selection.min_references} references; check that the files describe the same images"
        )
    return Benchmark(name, split, len(subset_ids), [records_by_id[key] for key in scored_ids], records_by_id)


def _select_subset(split: Split, requested: str | None) -> tuple[str, frozenset[str]]:
    """Return the benchmark's name, and the ids of the `requested` subset or of the default one."""
    available = [subset for subset in SUBSETS if split.ids[subset]]
    if not requested and len(available) == 1:
        return "all references", split.ids[available[0]]
    subset = requested or "test"
    if subset not in available:
        raise NbtError(f"the data has no '{subset}' split; select one of {', '.join(available)}")
    return f"{split.kind} {subset}", split.ids[subset]
