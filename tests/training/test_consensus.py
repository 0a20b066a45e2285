from dataclasses import replace

import numpy as np
import pytest
from factories import ARCHS, LEFT, RIGHT, ROOT, make_annotation, make_detections, make_embedding, write_store
from nbt_apps.cli.main import main
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from training_helpers import (
    BASE_CONFIG,
    CPU,
    caption_rows,
    find_trained_ids,
    train_and_load,
    update_config,
    update_model_config,
)

from nbt import NbtError
from nbt.data.splits import Split
from nbt.data.store import FeatureStore
from nbt.decoding.generation import CaptionGenerator
from nbt.decoding.request import CaptionRequest
from nbt.metrics.language import DocumentFrequencies, compute_cider
from nbt.models.file import load_model, save_model
from nbt.structures import ImageFeatures
from nbt.text.ngrams import Ngrams
from nbt.text.tokenization import tokenize_caption
from nbt.training.captioning import consensus
from nbt.training.captioning.consensus import fit_consensus
from nbt.training.captioning.validation import CaptionValidationResult, CaptionValidator
from nbt.training.config import DataConfig
from nbt.training.trainer import train_model
from nbt.vision.extractor import FeatureExtractorConfig

CAPTIONS = ["A cat naps here.", "A dog naps here.", "A cat jumps here.", "A dog jumps here."]
RECORDS = [
    make_annotation(f"p{index}", caption, caption.split()[1], split="val" if index < 4 else "train")
    for index, caption in enumerate(CAPTIONS * 11)
]
EMBEDDING_SEEDS = [0, 0, 1, 1] * 11  # Only the embedding distinguishes "naps" from "jumps".


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = write_store(tmp_path_factory.mktemp("store") / "store.h5", RECORDS, embedding_seeds=EMBEDDING_SEEDS)
    with FeatureStore(path) as opened:
        yield opened


@pytest.fixture(scope="module")
def base_path(tmp_path_factory):
    return train_on_constant_embeddings(tmp_path_factory.mktemp("base"), BASE_CONFIG)


@pytest.fixture(scope="module")
def model(base_path, store):
    return fit_model(base_path, store)


@pytest.fixture
def constant_score(monkeypatch):
    """Makes every validation give the same CIDEr, for tests of what a reranker stores."""
    set_validation_scores(monkeypatch, 1, 1, 1)


def set_validation_scores(monkeypatch, *scores):
    results = (CaptionValidationResult({"CIDEr": score}, 4, []) for score in scores)
    monkeypatch.setattr(CaptionValidator, "validate_model", lambda *_: next(results))


def train_on_constant_embeddings(directory, config):
    """Train a model that cannot distinguish "naps" from "jumps", on images other than RECORDS."""
    records = [replace(record, id=f"base_{record.id}", file=f"base_{record.file}") for record in RECORDS]
    with FeatureStore(write_store(directory / "constant.h5", records, embedding_seeds=[2] * len(records))) as store:
        return train_model([store], directory / "run", config, CPU)


def fit_model(path, store, weight=0.2, held_out=()):
    split = replace(Split.from_annotations(store.records), held_out=held_out)
    return fit_consensus(load_model(path), [store], split, weight)


def generate_texts(model, store):
    return [caption.text for caption in caption_rows(model, store, 4)]


def estimate_cider(model, hypotheses, regions, embedding_seed=0, reference_weights=None):
    weights = np.zeros(len(hypotheses)) if reference_weights is None else np.array(reference_weights)
    return model.reranker.estimate_cider(make_embedding(embedding_seed).global_embedding, regions, hypotheses, weights)


@pytest.mark.parametrize("arch", ARCHS)
def test_reranker_selects_captions_of_similar_images(store, tmp_path, arch):
    path = train_on_constant_embeddings(tmp_path, update_model_config(BASE_CONFIG, arch=arch))
    assert generate_texts(load_model(path), store) != CAPTIONS
    assert generate_texts(fit_model(path, store), store) == CAPTIONS


def test_reranker_with_zero_weight_keeps_most_probable_caption(base_path, store):
    assert generate_texts(fit_model(base_path, store, weight=0), store) == generate_texts(load_model(base_path), store)


def test_reranker_estimate_approximates_cider(model):
    hypotheses = list(map(tokenize_caption, [*CAPTIONS, "A cat naps.", "Zebras fly."]))
    references = [[tokenize_caption(record.captions[0])] for record in RECORDS[4:]]
    frequencies = DocumentFrequencies.from_ngrams(Ngrams([()] * 40, references))
    expected = compute_cider(Ngrams(hypotheses, [hypotheses[:1]], [0] * 6), frequencies)
    actual = estimate_cider(model, hypotheses, make_detections(("cat", LEFT)))
    assert actual == pytest.approx(expected, rel=0.15, abs=15)
    assert actual.argmax() == 0
    assert actual[-1] == 0


@pytest.mark.parametrize(("weight", "expected"), [(1, 1000), (0.5, 500)])
def test_reranker_counts_weighted_hypothesis_as_reference(model, weight, expected):
    hypotheses = [["zebras", "fly", "so", "high"], ["yaks", "sing"]]
    actual = estimate_cider(model, hypotheses, make_detections(), reference_weights=[weight, 0])
    assert actual == pytest.approx([expected, 0])


def test_reranker_orders_alternatives(model, store):
    for caption, expected in zip(caption_rows(model, store, 4, top=3), CAPTIONS, strict=True):
        probabilities = [alternative.probability for alternative in caption.alternatives]
        assert caption.text == caption.alternatives[0].text == expected
        assert probabilities == sorted(probabilities, reverse=True)


def test_reranker_needs_no_embedding_and_no_known_label(model):
    request = CaptionRequest(ImageFeatures(9, 9, make_detections(("dog", LEFT)), None))
    (caption,) = CaptionGenerator(model.network, reranker=model.reranker).generate_captions([request])
    assert "dog" in caption.text
    for regions in (make_detections(), make_detections(("capybara", LEFT))):
        naps_score, jumps_score = estimate_cider(model, [["naps"], ["jumps"]], regions, embedding_seed=1)
        assert jumps_score > naps_score


def test_reranker_of_format_3_gives_recorded_estimates():
    model = load_model(ROOT / "tests/fixtures/model_v3.safetensors")
    actual = estimate_cider(model, list(map(tokenize_caption, CAPTIONS)), make_detections(("cat", LEFT)))
    assert actual == pytest.approx([18.4, 19.3, 18.4, 19.3], abs=0.1)


@pytest.mark.usefixtures("constant_score")
def test_fit_consensus_prefers_training_images_with_most_captions(base_path, tmp_path, monkeypatch):
    monkeypatch.setattr(consensus, "MAX_CONSENSUS_IMAGES", 20)
    records = [replace(record, captions=record.captions * (1 + index % 2)) for index, record in enumerate(RECORDS)]
    records.append(replace(records[1], id="test", file="test.jpg", split="test"))
    annotation_only = [replace(records[5], id="layout", file="layout.jpg")]
    with FeatureStore(write_store(tmp_path / "store.h5", records, annotation_only)) as store:
        assert find_trained_ids(fit_model(base_path, store), store) == {record.id for record in RECORDS[5::2]}


@pytest.mark.usefixtures("constant_score")
def test_fit_consensus_excludes_held_out_category(base_path, store):
    model = fit_model(base_path, store, held_out=("dog",))
    assert find_trained_ids(model, store) == {record.id for record in RECORDS[4::2]}
    assert model.history.held_out == []


@pytest.mark.usefixtures("constant_score")
def test_fit_consensus_drops_rare_ngrams(base_path, tmp_path):
    records = RECORDS.copy()
    records[4:8] = [replace(record, captions=(*record.captions, "Tibbles")) for record in records[4:8]]
    with FeatureStore(write_store(tmp_path / "store.h5", records)) as store:
        hashes = fit_model(base_path, store).reranker.hashes
    assert Ngrams([["naps"]], [[]]).hashes[0] in hashes
    assert Ngrams([["tibbles"]], [[]]).hashes[0] not in hashes


def test_fit_consensus_uses_stored_data_settings(tmp_path):
    config = update_config(BASE_CONFIG, max_val_photos=3, data=DataConfig(min_word_count=1, true_boxes=True))
    base_path = train_on_constant_embeddings(tmp_path, config)
    wrong_detections = [make_detections(("dog" if "cat" in r.captions[0] else "cat", RIGHT)) for r in RECORDS]
    path = write_store(tmp_path / "store.h5", RECORDS, detections=wrong_detections, embedding_seeds=EMBEDDING_SEEDS)
    with FeatureStore(path) as store:
        scores = fit_model(base_path, store).history.consensus.validation_scores
    assert scores["box_accuracy"] == 100
    assert scores["photos"] == 3


def test_fit_consensus_does_not_modify_its_input(base_path, store):
    base = load_model(base_path)
    fit_consensus(base, [store], Split.from_annotations(store.records), 0.2)
    assert base.reranker is None
    assert base.history == load_model(base_path).history


def test_fit_consensus_rejects_result_worse_than_existing_reranker(model, store, monkeypatch):
    set_validation_scores(monkeypatch, 10, 30, 20)
    with pytest.raises(NbtError, match=r"from 30\.0 to 20\.0"):
        fit_consensus(model, [store], Split.from_annotations(store.records), 0.2)


@pytest.mark.parametrize(
    ("records", "config", "expected_message"),
    [
        (RECORDS[:8], None, "no word occurs in the captions of 5"),
        ([*RECORDS[:4], replace(RECORDS[4], captions=())], None, "no word occurs in the captions of 5"),
        (RECORDS, FeatureExtractorConfig(encoder="other"), "prepare the store with that encoder"),
    ],
)
def test_fit_consensus_rejects_unsuitable_store(base_path, tmp_path, records, config, expected_message):
    path = write_store(tmp_path / "store.h5", records, config=config)
    with FeatureStore(path) as store, pytest.raises(NbtError, match=expected_message):
        fit_model(base_path, store)


@pytest.mark.usefixtures("constant_score")
@pytest.mark.parametrize("version", [1, 2])
def test_fit_consensus_keeps_calibrator_of_earlier_format(store, version):
    model = fit_model(ROOT / f"tests/fixtures/model_v{version}.safetensors", store)
    assert len(model.reranker.keys) == 40
    assert (model.calibrator is None) == (version == 1)


def test_fine_tuning_drops_reranker(model, store, tmp_path):
    assert train_and_load([store], tmp_path, update_config(BASE_CONFIG, max_steps=2), base=model).reranker is None


def test_load_model_reports_damaged_reranker(model, tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(model, path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    for damaged in (tensors["consensus"][:-30], tensors["consensus"][:0], tensors["consensus"].roll(1)):
        save_file(tensors | {"consensus": damaged}, tmp_path / "bad.safetensors", metadata)
        with pytest.raises(NbtError, match="damaged"):
            load_model(tmp_path / "bad.safetensors")


@pytest.fixture
def run_consensus(base_path, store, capsys):
    def run_command(output_path, *options):
        arguments = ["consensus", store.path, "--model", base_path, "--out", output_path, "--device", "cpu", *options]
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--include-per-image-data"])
        return exit_info.value.code, capsys.readouterr().err

    return run_command


def test_consensus_command_writes_only_new_file(run_consensus, base_path, store, tmp_path):
    base_content = base_path.read_bytes()
    (tmp_path / "ids.txt").write_text("p4 p5")
    status, message = run_consensus(tmp_path / "new.safetensors", "--val-ids", tmp_path / "ids.txt")
    assert status == 0
    assert "consensus of 38 images, val CIDEr goes from" in message
    model = load_model(tmp_path / "new.safetensors")
    assert generate_texts(model, store) == CAPTIONS
    assert model.network.word_vectors.equal(load_model(base_path).network.word_vectors)
    assert store.path.name.encode() not in (tmp_path / "new.safetensors").read_bytes()
    assert "would overwrite" in run_consensus(base_path)[1]
    assert base_path.read_bytes() == base_content
    assert "--weight" in run_consensus(tmp_path / "nan.safetensors", "--weight", "nan")[1]


def test_consensus_command_does_not_write_worse_model(run_consensus, tmp_path, monkeypatch):
    set_validation_scores(monkeypatch, 30, 29.5)
    status, message = run_consensus(tmp_path / "new.safetensors")
    assert status == 1
    assert "from 30.0 to 29.5" in message
    assert not list(tmp_path.iterdir())
