"""METEOR and SPICE, from the jars that pycocoevalcap ships.

The jars run directly and with a timeout, because pycocoevalcap's wrappers can hang, write into site-packages and
download CoreNLP without asking.
"""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from nbt.errors import NbtError
from nbt.metrics.base import Metric, build_ratio_metric
from nbt.metrics.scorer import Hypotheses, NotRun, Scorer, ScorerResults
from nbt.text.ngrams import Words

_CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")

# Meteor 1.5's parameters for English.
_ALPHA = 0.85
_BETA = 0.2
_GAMMA = 0.6
_DELTA = 0.75
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])  # Exact, stem, synonym and paraphrase matches.

# The columns of Meteor's statistics. A pair is (hypothesis, reference).
_WORD_COUNTS = slice(0, 2)
_FUNCTION_WORD_COUNTS = slice(2, 4)
_STAGE_MATCH_COUNTS = slice(4, 20)  # For each stage, a pair for content words and a pair for function words.
_CHUNK_COUNT = 20
_MATCH_COUNTS = slice(21, 23)
_COLUMN_COUNT = 23


class MetricUnavailableError(NbtError):
    """One metric cannot be computed; the message gives the reason. The other metrics are unaffected."""


class JavaScorer(Scorer):
    """METEOR and SPICE."""

    def compute_metrics(self, hypotheses: Hypotheses) -> ScorerResults:
        return {
            "METEOR": self._run_metric(compute_meteor, hypotheses),
            "SPICE": self._run_metric(compute_spice, hypotheses),
        }

    def _run_metric(self, compute_metric: Callable[..., Metric], hypotheses: Hypotheses) -> Metric | NotRun:
        if not self.options.java:
            return NotRun("Java is switched off")
        try:
            return compute_metric(hypotheses.words, self.references.words, self.options.java_timeout)
        except MetricUnavailableError as error:
            return NotRun(str(error))


def compute_meteor(hypotheses: Sequence[Words], references: Sequence[Sequence[Words]], timeout: float) -> Metric:
    """Return corpus METEOR for one hypothesis per image. `timeout` is in seconds."""
    lines = []
    for hypothesis, image_references in zip(hypotheses, references, strict=True):
        fields = map(_format_meteor_field, [*image_references, hypothesis])
        lines.append(" ||| ".join(["SCORE", *fields]) + "\n")
    jar = _find_jar("meteor/meteor-1.5.jar")
    output = _run_jar(jar, "2G", ["-", "-", "-stdio", "-l", "en", "-norm"], timeout, "".join(lines))
    try:
        stats = np.array(output.split(), float).reshape(len(hypotheses), _COLUMN_COUNT)
    except ValueError as error:
        raise MetricUnavailableError("Meteor did not return one result for each caption") from error

    # Meteor applies no fragmentation penalty to a hypothesis that matches entirely in one chunk.
    is_fully_matched = (stats[:, _MATCH_COUNTS] == stats[:, _WORD_COUNTS]).all(1)
    stats[is_fully_matched & (stats[:, _CHUNK_COUNT] == 1), _CHUNK_COUNT] = 0
    return Metric(stats, _compute_meteor_from_totals)


def compute_spice(hypotheses: Sequence[Words], references: Sequence[Sequence[Words]], timeout: float) -> Metric:
    """Return the mean SPICE for one hypothesis per image. `timeout` is in seconds."""
    jar = _find_jar("spice/spice-1.0.jar")
    if not all((jar.parent / "lib" / name).exists() for name in _CORENLP_JARS):
        raise MetricUnavailableError(f"needs {' and '.join(_CORENLP_JARS)} in pycocoevalcap's spice/lib directory")
    items = []
    for index, (hypothesis, image_references) in enumerate(zip(hypotheses, references, strict=True)):
        items.append({"image_id": index, "test": " ".join(hypothesis), "refs": list(map(" ".join, image_references))})

    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "in.json")
        output_path = Path(directory, "out.json")
        input_path.write_text(json.dumps(items))
        _run_jar(jar, "8G", [input_path, "-cache", directory, "-out", output_path, "-subset", "-silent"], timeout)
        try:
            scores = {item["image_id"]: item["scores"]["All"]["f"] for item in json.loads(output_path.read_bytes())}
            return build_ratio_metric([float(scores[index]) for index in range(len(items))], scale=100)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MetricUnavailableError("SPICE did not return one result for each caption") from error


def _find_jar(relative_path: str) -> Path:
    if not shutil.which("java"):
        raise MetricUnavailableError("no java on PATH")
    spec = find_spec("pycocoevalcap")
    if not spec or not spec.submodule_search_locations:
        raise MetricUnavailableError("pycocoevalcap is not installed; install nbt with the extra 'eval'")
    return Path(next(iter(spec.submodule_search_locations)), relative_path)


def _run_jar(jar: Path, heap_size: str, arguments: Sequence[object], timeout: float, stdin: str = "") -> str:
    """Run `jar` and return its standard output."""
    command = ["java", f"-Xmx{heap_size}", "-Dfile.encoding=UTF-8", "-jar", str(jar), *map(str, arguments)]
    try:
        result = subprocess.run(
            command, input=stdin, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired as error:
        raise MetricUnavailableError(f"timed out after {timeout:g} s; increase the Java timeout") from error
    if result.returncode:
        message = result.stderr.strip() or f"exit status {result.returncode}"
        raise MetricUnavailableError(f"Java failed: {message.splitlines()[0]}")
    return result.stdout


def _format_meteor_field(words: Words) -> str:
    """Join `words` without any bar or line break, which delimit Meteor's fields and requests."""
    return " ".join(" ".join(words).replace("|", " ").split())


def _compute_meteor_from_totals(totals: np.ndarray) -> np.ndarray:
    """Map `totals` [..., _COLUMN_COUNT] to scores [...]."""
    word_counts = totals[..., _WORD_COUNTS]
    function_word_counts = totals[..., _FUNCTION_WORD_COUNTS]
    weighted_lengths = _DELTA * (word_counts - function_word_counts) + (1 - _DELTA) * function_word_counts
    stage_matches = totals[..., _STAGE_MATCH_COUNTS].reshape(*totals.shape[:-1], 4, 2, 2)  # [..., stage, class, pair]
    weighted_matches = np.einsum("...scp,s,c->...p", stage_matches, _STAGE_WEIGHTS, [_DELTA, 1 - _DELTA])
    precision, recall = np.moveaxis(weighted_matches / weighted_lengths, -1, 0)
    f_mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
    fragmentation = totals[..., _CHUNK_COUNT] / totals[..., _MATCH_COUNTS].mean(-1)
    scores = 100 * f_mean * (1 - _GAMMA * fragmentation**_BETA)
    return np.where(word_counts[..., 1] > 0, np.nan_to_num(scores), np.nan)
