"""Finished hypotheses: collecting them during a beam search, deciding when to stop, and backtracking."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbt.decoding.detokenization import decode_words
from nbt.decoding.grammar import GRAMMAR_PENALTY
from nbt.text.vocabulary import Vocabulary


class DecodedStep(NamedTuple):
    """One token of a finished hypothesis."""

    token: int
    region: int  # NO_REGION for a text word
    confidence: float  # the probability of the word, or of the slot's region, name and plurality together
    sentinel_prob: float  # the probability of a text word in this step
    name_ids: list[int]  # a slot's most probable names, the selected one first
    name_probs: list[float]


class Hypothesis(NamedTuple):
    """A finished caption."""

    steps: list[DecodedStep]  # without END
    score: float
    is_late: bool = False  # whether it finished after the step at which a search with top=1 would have stopped

    @property
    def tokens(self) -> list[int]:
        return [step.token for step in self.steps]


class StepRecord(NamedTuple):
    """One step of all R rows: a backpointer, followed by the fields of `DecodedStep`."""

    parent_rows: Tensor  # long [R]
    tokens: Tensor  # long [R]
    regions: Tensor  # long [R]
    confidences: Tensor  # [R]
    sentinel_probs: Tensor  # [R]
    name_ids: Tensor  # long [R, names]
    name_probs: Tensor  # [R, names]


class HypothesisCollector:
    """Collects the endings of each request's last beam, which is the one that satisfies all constraints.

    A request is done when no active hypothesis scores above its `2 * top - 1` best endings; the margin over `top`
    allows for duplicate texts. Its later endings are discarded, so its result does not depend on the other requests.
    """

    def __init__(self, top_counts: Sequence[int], beam_count: int, beam_width: int, device: torch.device) -> None:
        """`top_counts` has the `top` option of each of the B requests. `beam_count` is S and `beam_width` is W."""
        batch_size = len(top_counts)
        kept_counts = [2 * top - 1 for top in top_counts]
        self._shape = (batch_size, beam_count, beam_width)
        self._last_ranks = torch.tensor(kept_counts, device=device)[:, None] - 1  # [B, 1]
        self._best_scores = torch.full((batch_size, max(kept_counts)), -torch.inf, device=device)  # sorted in each row
        self._is_done = torch.zeros(batch_size, 1, dtype=torch.bool, device=device)
        self._is_top1_done = torch.zeros_like(self._is_done)
        self._top1_step_counts = torch.zeros_like(self._last_ranks)  # [B, 1]: the steps of a search with top=1
        self._end_scores: list[Tensor] = []  # [B, W] for each step
        self._records: list[StepRecord] = []

    def add_endings(self, scores: Tensor) -> None:
        """Record the `scores` [R] that the active hypotheses have if they end in the current step."""
        end_scores = scores.view(self._shape)[:, -1].masked_fill(self._is_done, -torch.inf)
        self._end_scores.append(end_scores)
        self._best_scores = torch.cat([self._best_scores, end_scores], 1).topk(self._best_scores.shape[1]).values

    def add_step(self, record: StepRecord) -> None:
        """Record how each active hypothesis was extended, for backtracking."""
        self._records.append(record)

    def update_done_flags(self, active_scores: Tensor) -> bool:
        """Apply the stopping rule to the `active_scores` [R] of the next step. Return whether all requests are done."""
        best_active_scores = active_scores.view(self._shape[0], -1).amax(1, keepdim=True)
        is_outscored = best_active_scores <= self._best_scores  # Later word bonuses rarely reverse this.
        self._top1_step_counts += ~self._is_top1_done
        self._is_top1_done |= is_outscored[:, :1]
        self._is_done |= is_outscored.gather(1, self._last_ranks)
        return bool(self._is_done.all())

    def finalize_hypotheses(self, vocabulary: Vocabulary) -> list[Iterator[Hypothesis]]:
        """Return a lazy iterator over each request's hypotheses with distinct texts, by descending score."""
        end_scores = torch.stack(self._end_scores, 1).flatten(1).cpu().numpy()  # [B, steps * W]
        history = [torch.stack(column).cpu().numpy() for column in zip(*self._records, strict=True)]
        return [
            self._iterate_hypotheses(request_index, end_scores[request_index], step_count, history, vocabulary)
            for request_index, step_count in enumerate(self._top1_step_counts.flatten().tolist())
        ]

    def _iterate_hypotheses(
        self,
        request_index: int,
        end_scores: np.ndarray,
        top1_step_count: int,
        history: list[np.ndarray],
        vocabulary: Vocabulary,
    ) -> Iterator[Hypothesis]:
        """Yield one request's hypotheses. One with a grammar penalty is yielded only if it is the best."""
        _, beam_count, beam_width = self._shape
        last_beam_start = ((request_index + 1) * beam_count - 1) * beam_width
        seen_texts: set[tuple[str, ...]] = set()
        for index in np.argsort(-end_scores, kind="stable").tolist():
            score = float(end_scores[index])
            if score <= (GRAMMAR_PENALTY if seen_texts else -np.inf):
                return
            length, rank = divmod(index, beam_width)
            steps = _backtrack_steps(history, last_beam_start + rank, length)
            hypothesis = Hypothesis(steps, score, is_late=length >= top1_step_count)
            text = tuple(decode_words(vocabulary, hypothesis.tokens))
            if text not in seen_texts:
                seen_texts.add(text)
                yield hypothesis


def _backtrack_steps(history: list[np.ndarray], row: int, length: int) -> list[DecodedStep]:
    """Return the `length` steps that lead to `row`. `history` has one array [steps, R, ...] per `StepRecord` field."""
    steps = []
    for step_index in reversed(range(length)):
        row, *fields = (column[step_index, row].tolist() for column in history)
        steps.append(DecodedStep(*fields))
    return steps[::-1]
