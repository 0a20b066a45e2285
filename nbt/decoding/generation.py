"""`CaptionGenerator`: batches requests, and runs search, reranking and calibration on each batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import batched, islice
from typing import Any, NamedTuple

import numpy as np

from nbt.data.regions import ModelInput, collate_regions
from nbt.decoding.beam_search import SearchSettings, run_beam_search
from nbt.decoding.caption_builder import build_caption
from nbt.decoding.confidence import attach_confidence, attach_zero_shot_confidence
from nbt.decoding.config import DecodeConfig
from nbt.decoding.constraint_tensors import build_constraint_tensors
from nbt.decoding.constraints import SearchSpace, build_search_space, check_pointer_support
from nbt.decoding.grammar import build_grammar_tables
from nbt.decoding.hypotheses import Hypothesis
from nbt.decoding.medium import describe_medium
from nbt.decoding.request import CaptionRequest
from nbt.decoding.reranking import rerank_hypotheses
from nbt.decoding.vocabulary_filter import build_vocabulary_filter
from nbt.decoding.word_evidence import WordEvidence
from nbt.errors import NbtError
from nbt.models.base import CaptionModel
from nbt.models.factory import extend_labels
from nbt.postprocessing.calibration import ConfidenceCalibrator
from nbt.postprocessing.consensus import ConsensusReranker
from nbt.results import Caption
from nbt.text.vocabulary import Vocabulary
from nbt.vision.naming.classifier import get_default_classifier

_MIN_OOD_FRACTION = 0.9  # of the calibrator's threshold
BATCH_SIZE = 16  # requests that a stream reads before it decodes them
MAX_HYPOTHESES_PER_REQUEST = 2048  # of S * W. Memory is linear in this number, and time in S times this number.

_MAX_HYPOTHESES_PER_BATCH = 1024  # of B * S * W, unless B is 1. Each hypothesis has a copy of the encoder output.
_DEFAULT_BEAM_WIDTH = 3
_DEFAULT_RERANKED_BEAM_WIDTH = 5  # A reranker gains from more hypotheses.
_FILTER_CACHE_SIZE = 16
_DEFAULT_CONFIG = DecodeConfig()


class _SearchShape(NamedTuple):
    """Requests share a search only if these agree, so that no request pays for the beams of another."""

    constraint_count: int
    beam_width: int

    @property
    def hypothesis_count(self) -> int:
        return self.beam_width << self.constraint_count


class _Job(NamedTuple):
    """A validated request."""

    position: int  # in the caller's sequence
    request: CaptionRequest
    space: SearchSpace


class CaptionGenerator:
    """Captions `CaptionRequest`s with one network.

    Args:
        network: A network in evaluation mode, already on the device on which it is to run.
        config: The settings that all requests share.
        reranker: Reranks each request's hypotheses. Without one, the search's order stands.
        calibrator: Estimates `Caption.confidence`. Without one, that is None.
    """

    def __init__(
        self,
        network: CaptionModel,
        config: DecodeConfig = _DEFAULT_CONFIG,
        reranker: ConsensusReranker | None = None,
        calibrator: ConfidenceCalibrator | None = None,
    ) -> None:
        self.network = network
        self.config = config
        self.reranker = reranker
        self.calibrator = calibrator
        self._grammar = build_grammar_tables(network.vocabulary, network.device)
        self._get_vocabulary_filter = lru_cache(_FILTER_CACHE_SIZE)(
            partial(build_vocabulary_filter, network.vocabulary)
        )

    @property
    def beam_width(self) -> int:
        """The width of each beam. A request whose `top` is larger uses that instead."""
        return self.config.beam or (_DEFAULT_RERANKED_BEAM_WIDTH if self.reranker else _DEFAULT_BEAM_WIDTH)

    @property
    def max_words(self) -> int:
        """The maximum number of tokens in a caption."""
        return self.config.max_words or self.network.config.max_words

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise NbtError if `options`, a result of `parse_options`, would fail with this network on every image."""
        self._get_vocabulary_filter(options.get("avoid", ()), options.get("neutral", False))
        for name in ("mention", "boxes"):
            if options.get(name):
                check_pointer_support(self.network, name)

    def generate_captions(self, requests: Sequence[CaptionRequest]) -> list[Caption | NbtError]:
        """Return the caption or the error of each of `requests`, in order. No request affects another's result."""
        results: dict[int, Caption | NbtError] = {}
        jobs_by_shape = defaultdict(list)
        for position, request in enumerate(requests):
            try:
                space = self._resolve_request(request)
                jobs_by_shape[self._compute_search_shape(request, space)].append(_Job(position, request, space))
            except NbtError as error:
                results[position] = error
        for shape, jobs in jobs_by_shape.items():
            for batch in batched(jobs, max(1, _MAX_HYPOTHESES_PER_BATCH // shape.hypothesis_count)):
                results |= self._decode_batch(batch, shape.beam_width)
        return [results[position] for position in range(len(results))]

    def stream_captions(self, requests: Iterable[CaptionRequest]) -> Iterator[Caption]:
        """Yield the caption of each of `requests`, reading `BATCH_SIZE` at a time. A failed one raises its NbtError."""
        for batch in batched(requests, BATCH_SIZE):
            for result in self.generate_captions(batch):
                if isinstance(result, NbtError):
                    raise result
                yield result

    def _resolve_request(self, request: CaptionRequest) -> SearchSpace:
        if not isinstance(request, CaptionRequest):
            raise TypeError(f"a request has type {type(request).__name__}; expected CaptionRequest(features, ...)")
        embedding = request.features.embedding
        if embedding is not None and embedding.grid.shape[-1] != self.network.channels:
            raise NbtError(
                f"{request.image_name}: its features have {embedding.grid.shape[-1]} channels, but the model expects "
                f"{self.network.channels}; extract them with the model's own encoder"
            )
        space = build_search_space(request, self.network, self._get_vocabulary_filter(request.avoid, request.neutral))
        zero_shot_embedding = self._get_zero_shot_embedding(request)
        if zero_shot_embedding is None:
            return space
        return self._word_evidence.add_evidence(space, zero_shot_embedding, self._is_out_of_distribution(request))

    def _is_out_of_distribution(self, request: CaptionRequest) -> bool:
        embedding = request.features.embedding
        if not self.calibrator or not embedding:
            return False
        ood_score = self.calibrator.ood_detector.compute_ood_score(embedding.global_embedding)
        return ood_score > _MIN_OOD_FRACTION * self.calibrator.ood_threshold

    def _get_zero_shot_embedding(self, request: CaptionRequest) -> np.ndarray | None:
        return request.features.zero_shot_embedding if self.network.vocabulary.is_zero_shot else None

    @cached_property
    def _word_evidence(self) -> WordEvidence:
        return WordEvidence(self.network.vocabulary, get_default_classifier())

    def _compute_search_shape(self, request: CaptionRequest, space: SearchSpace) -> _SearchShape:
        shape = _SearchShape(len(space.constraints), max(self.beam_width, request.top))
        if shape.hypothesis_count > MAX_HYPOTHESES_PER_REQUEST:
            max_width = MAX_HYPOTHESES_PER_REQUEST >> shape.constraint_count
            raise NbtError(
                f"{request.image_name}: {shape.constraint_count} required objects at a beam width of "
                f"{shape.beam_width} need {shape.hypothesis_count:,} hypotheses, but the limit is "
                f"{MAX_HYPOTHESES_PER_REQUEST:,}; set top and beam to at most {max_width}, or require fewer objects"
            )
        return shape

    def _decode_batch(self, jobs: Sequence[_Job], beam_width: int) -> dict[int, Caption | NbtError]:
        """Run one search for `jobs`, and return each result under its job's position."""
        try:
            network = extend_labels(self.network, (label for job in jobs for label in job.space.regions.labels))
        except NbtError as error:  # The text encoder is unavailable. Only the jobs that need it may fail.
            return self._decode_separately(jobs, beam_width, error)

        vocabulary = network.vocabulary
        inputs = [ModelInput(job.space.input_regions, job.request.features.embedding) for job in jobs]
        batch = collate_regions(inputs, vocabulary.label_ids, network.config.regions.grid_side, network.channels)
        hypotheses_by_job = run_beam_search(
            network,
            batch.to(network.device),
            build_constraint_tensors(network, [job.space for job in jobs], self.config.ground_objects),
            self._grammar if network is self.network else build_grammar_tables(vocabulary, network.device),
            SearchSettings(beam_width, self.max_words, self.config.word_bonus),
            top_counts=[job.request.top for job in jobs],
        )
        return {
            job.position: self._build_result(job, hypotheses, vocabulary)
            for job, hypotheses in zip(jobs, hypotheses_by_job, strict=True)
        }

    def _decode_separately(
        self, jobs: Sequence[_Job], beam_width: int, error: NbtError
    ) -> dict[int, Caption | NbtError]:
        """Retry each of `jobs`, which failed together with `error`, in a batch of its own."""
        if len(jobs) == 1:
            return {jobs[0].position: NbtError(f"{jobs[0].request.image_name}: {error}")}
        results: dict[int, Caption | NbtError] = {}
        for job in jobs:
            results |= self._decode_batch([job], beam_width)
        return results

    def _build_result(self, job: _Job, hypotheses: Iterable[Hypothesis], vocabulary: Vocabulary) -> Caption | NbtError:
        _, request, space = job
        embedding = request.features.embedding
        if self.reranker and embedding:
            hypotheses = rerank_hypotheses(
                list(hypotheses), space, embedding.global_embedding, self.reranker, vocabulary
            )
        best_hypotheses = list(islice(hypotheses, request.top))
        if not best_hypotheses:
            return NbtError(
                f"{request.image_name}: beam search found no caption that satisfies all {len(space.constraints)} "
                f"constraints within max_words={self.max_words}; remove a mention, a box or an avoided word"
            )
        caption = build_caption(best_hypotheses, request.features, space, vocabulary)
        is_steered = bool(space.constraints) and not space.subject
        zero_shot_embedding = self._get_zero_shot_embedding(request)
        if zero_shot_embedding is not None and not is_steered:
            medium = get_default_classifier().find_medium(zero_shot_embedding)
            if medium:
                return describe_medium(caption, medium, vocabulary)
        if not self.calibrator or not embedding:
            return caption
        if zero_shot_embedding is not None:
            return attach_zero_shot_confidence(
                caption, embedding.global_embedding, zero_shot_embedding, self.calibrator, bool(space.subject)
            )
        return attach_confidence(caption, embedding.global_embedding, self.calibrator, is_steered)
