"""The interface of a group of metrics, and its inputs. `nbt.metrics.registry` lists the implementations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from nbt.data.annotations import ImageAnnotation
from nbt.data.splits import Split
from nbt.metrics.base import Metric
from nbt.results import Caption
from nbt.text.ngrams import Words
from nbt.text.tokenization import tokenize_caption


@dataclass(frozen=True)
class MetricOptions:
    frequencies: Path | None = None  # Stored document frequencies for CIDEr.
    chair_words: Path | None = None  # CHAIR's synonyms.txt, in place of the default lexicon.
    java: bool = True  # Whether to run METEOR and SPICE.
    java_timeout: float = 600  # Seconds, for each of them.


@dataclass(frozen=True)
class References:
    """The ground truth of the I scored images, shared by all systems."""

    records: list[ImageAnnotation]  # [I]
    dataset: Mapping[str, ImageAnnotation]  # The records of every subset, by id.
    split: Split

    @cached_property
    def words(self) -> list[list[Words]]:
        """For each image, its tokenized reference captions that have at least one word."""
        return [list(filter(None, map(tokenize_caption, record.captions))) for record in self.records]

    @cached_property
    def box_mask(self) -> np.ndarray:
        """bool [I]: the images with box annotations."""
        return np.array([record.has_box_annotations for record in self.records])

    @cached_property
    def has_phrases(self) -> bool:
        """Whether the boxes belong to caption phrases, as in Flickr30k Entities, and so do not cover every object."""
        return any(record.phrases for record in self.records)

    @property
    def has_exhaustive_boxes(self) -> bool:
        """Whether the images of `box_mask`, of which there is at least one, have a box for every object."""
        return bool(self.box_mask.any()) and not self.has_phrases

    def select_boxed_images(self, metrics: Mapping[str, Metric]) -> dict[str, Metric]:
        """Restrict `metrics` to the images with box annotations."""
        return {name: metric.select_images(self.box_mask) for name, metric in metrics.items()}


@dataclass(frozen=True)
class Hypotheses:
    """One system's captions, in the order of `References.records`."""

    captions: list[Caption]  # [I]
    is_grounded: bool  # Whether the system gives boxes.
    metrics: dict[str, Metric] = field(default_factory=dict)  # The results of the scorers that have already run.

    @cached_property
    def texts(self) -> list[str]:
        return [caption.text for caption in self.captions]

    @cached_property
    def words(self) -> list[Words]:
        return [tokenize_caption(text) for text in self.texts]


@dataclass(frozen=True)
class NotRun:
    """The result for a metric that applies to the benchmark but cannot be computed."""

    reason: str


ScorerResults = Mapping[str, Metric | NotRun]  # By the name that the report shows.


class Scorer(ABC):
    """A group of related metrics. One instance scores every system, so it can cache what it derives from references.

    The constructor runs before any caption is generated: load and validate option files there.
    """

    def __init__(self, references: References, options: MetricOptions) -> None:
        self.references = references
        self.options = options

    @abstractmethod
    def compute_metrics(self, hypotheses: Hypotheses) -> ScorerResults:
        """Score one system. Return an empty mapping if the group does not apply to the benchmark."""

    def get_notes(self) -> list[str]:
        """Return sentences for the report that state how these metrics were computed."""
        return []
