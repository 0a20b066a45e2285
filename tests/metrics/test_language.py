import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge

from nbt.metrics import java
from nbt.metrics.language import DocumentFrequencies, compute_bleu, compute_cider, compute_rouge_l
from nbt.text.ngrams import Ngrams

SENTENCES = st.lists(st.sampled_from(["a", "the", "dog", "cat", "on", "sits"]), min_size=1, max_size=9).map(" ".join)


def split_words(hypotheses, references):
    return list(map(str.split, hypotheses)), [list(map(str.split, group)) for group in references]


def to_coco_inputs(hypotheses, references):
    return dict(enumerate(references)), {index: [text] for index, text in enumerate(hypotheses)}


def test_bleu_matches_worked_example():
    metrics = compute_bleu(Ngrams(*split_words(["a a b c"], [["a b c d e", "x x x x x x x x"]])))
    brevity_penalty = math.exp(1 - 5 / 4)
    precisions = [3 / 4, 2 / 3, 1 / 2, 0]  # The second "a" is clipped.
    expected = [100 * brevity_penalty * math.prod(precisions[:order]) ** (1 / order) for order in (1, 2, 3, 4)]
    assert [metric.value for metric in metrics.values()] == pytest.approx(expected)


def test_rouge_l_matches_worked_example():
    precision = 3 / 4  # From the first reference.
    recall = 1 / 1  # From the second.
    expected = 100 * 2.44 * precision * recall / (recall + 1.44 * precision)
    assert compute_rouge_l("abcd", ["axcxdx", "b"]) == pytest.approx(expected)


def test_cider_matches_worked_example():
    """The word "a" occurs in both images, so its IDF is 0. Every other n-gram has an IDF of log 2."""
    scores = compute_cider(Ngrams(*split_words(["a dog", ""], [["a dog runs"], ["a cat"]])))
    cosines = [1 / math.sqrt(2), 1 / math.sqrt(2), 0, 0]
    assert scores == pytest.approx([1000 * np.mean(cosines) * math.exp(-1 / 72), 0])


def test_cider_with_stored_frequencies_matches_full_corpus(tmp_path):
    hypotheses, references = split_words(["a dog naps", "a cat"], [["a dog runs", "dog"], ["a cat naps"]])
    DocumentFrequencies.from_ngrams(Ngrams([()] * 2, references)).save(tmp_path / "frequencies")
    frequencies = DocumentFrequencies.load(tmp_path / "frequencies")
    (score,) = compute_cider(Ngrams(hypotheses[:1], references[:1]), frequencies)
    assert score == pytest.approx(compute_cider(Ngrams(hypotheses, references))[0])
    assert score > 0


def test_ngram_hashes_match_stored_frequency_format():
    expected = [3956067452647418077, 9082724480983494564, 18033575380669544960]
    assert Ngrams([["a", "dog"]], [[["a"]]]).hashes.tolist() == expected


@given(st.lists(st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=4)), min_size=2, max_size=5))
def test_language_metrics_match_pycocoevalcap(corpus):
    coco_inputs = to_coco_inputs(*zip(*corpus, strict=True))
    hypotheses, references = split_words(*zip(*corpus, strict=True))
    ngrams = Ngrams(hypotheses, references)
    assert compute_cider(ngrams) == pytest.approx(100 * Cider().compute_score(*coco_inputs)[1])
    expected_rouge = 100 * Rouge().compute_score(*coco_inputs)[1]
    assert list(map(compute_rouge_l, hypotheses, references)) == pytest.approx(expected_rouge)
    expected_bleu = Bleu(4).compute_score(*coco_inputs, verbose=0)[0]
    if min(expected_bleu) > 0.05:  # pycocoevalcap smooths an order that has no match.
        assert [metric.value / 100 for metric in compute_bleu(ngrams).values()] == pytest.approx(expected_bleu)


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_meteor_matches_pycocoevalcap_and_ignores_field_delimiters():
    hypotheses = ["a dog runs home", "the cats sleeping on a sofa", "zebra", "un café noir", ""]
    references = [
        ["a dog runs home"],
        ["a cat sleeps on the couch", "a pet"],
        ["a bus"],
        ["un café au lait"],
        ["a man"],
    ]
    corpus_score, image_scores = Meteor().compute_score(*to_coco_inputs(hypotheses, references))
    references[3] = ["un café ||| au lait"]
    metric = java.compute_meteor(*split_words(hypotheses, references), timeout=120)
    assert metric.value == pytest.approx(100 * corpus_score)
    assert metric.compute_weighted(np.eye(5)) == pytest.approx(100 * np.array(image_scores))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "no java"),
        ("exec /bin/sleep 60", "timed out after 1 s"),
        ("echo Boom >&2; exit 1", "Boom"),
        (":", "one result for each caption"),
    ],
)
def test_meteor_reports_java_failure(tmp_path, monkeypatch, script, reason):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "java").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "java").chmod(0o755)
    with pytest.raises(java.MetricUnavailableError, match=reason):
        java.compute_meteor([["a"]], [[["a"]]], timeout=1)


def test_spice_requires_corenlp_and_orders_scores_by_id(tmp_path, monkeypatch):
    def run_mock_jar(jar, heap_size, arguments, timeout):
        output = '[{"image_id": 1, "scores": {"All": {"f": 0.5}}}, {"image_id": 0, "scores": {"All": {"f": 0.1}}}]'
        arguments[arguments.index("-out") + 1].write_text(output)

    monkeypatch.setattr(java, "_find_jar", lambda _: tmp_path / "spice.jar")
    with pytest.raises(java.MetricUnavailableError, match="corenlp"):
        java.compute_spice([["a"]], [[["a"]]], timeout=1)

    monkeypatch.setattr(java, "_CORENLP_JARS", ())
    monkeypatch.setattr(java, "_run_jar", run_mock_jar)
    metric = java.compute_spice([["a"], ["b"]], [[["a"]], [["b"]]], timeout=1)
    assert metric.compute_weighted(np.eye(2)) == pytest.approx([10, 50])
