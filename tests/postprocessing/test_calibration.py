from dataclasses import replace

import numpy as np
import pytest
import torch
from factories import CONFIG, LEFT, make_detections, make_embedding, make_pet_annotation, write_store

from nbt.data.store import FeatureStore
from nbt.decoding.generation import CaptionGenerator
from nbt.decoding.request import CaptionRequest, TopDetectionConstraints
from nbt.models.file import load_model
from nbt.postprocessing.calibration import CalibrationFeatures, ConfidenceCalibrator, MahalanobisOodDetector
from nbt.results import NO_SCENE_CAPTION
from nbt.runtime.distributed import DistributedContext
from nbt.structures import ImageFeatures
from nbt.training.config import DataConfig, TrainConfig
from nbt.training.trainer import train_model


def make_in_distribution_embedding(seed):
    """Build an embedding whose global vector is 0 in its last channel."""
    embedding = make_embedding(seed)
    return replace(embedding, global_embedding=embedding.global_embedding * [1, 1, 1, 1, 1, 0])


def test_ood_score_is_high_in_a_direction_without_training_variance():
    detector = MahalanobisOodDetector.fit(np.random.default_rng(0).normal(size=(500, 3)) * [1, 1, 0.01])
    assert detector.compute_ood_score(np.array([5, 5, 0])) < 5
    assert detector.compute_ood_score(np.array([0, 0, 1])) > 100


def test_confidence_matches_the_accuracy_and_falls_to_zero_out_of_distribution():
    low_score = CalibrationFeatures([0.5], [0.6], 10)
    high_score = CalibrationFeatures([0.5], [0.99], 10)
    is_correct = [index < 30 for index in range(100)] + [index < 90 for index in range(100)]
    calibrator = ConfidenceCalibrator.fit(None, [low_score] * 100 + [high_score] * 100, is_correct)
    assert calibrator.compute_confidence(low_score) == pytest.approx(0.3, abs=0.01)
    assert calibrator.compute_confidence(high_score) == pytest.approx(0.9, abs=0.01)
    assert 0 < calibrator.compute_confidence(high_score._replace(ood_score=12)) < 0.6
    assert calibrator.compute_confidence(high_score._replace(ood_score=15)) == 0


@pytest.mark.parametrize("validation_count", [199, 200])
def test_training_fits_a_calibrator_given_200_validation_images(tmp_path, monkeypatch, validation_count):
    annotations = []
    for index in range(300):
        annotation = make_pet_annotation(index, "val" if index < validation_count else "train")
        annotations.append(replace(annotation, captions=annotation.captions * 3))
    monkeypatch.setattr(
        FeatureStore, "read_global_embedding", lambda _, row: make_in_distribution_embedding(row).global_embedding
    )
    config = TrainConfig(
        max_steps=20, learning_rate=0.02, validations=1, model=CONFIG, data=DataConfig(min_word_count=1)
    )
    with FeatureStore(write_store(tmp_path / "pets.h5", annotations)) as store:
        model = load_model(train_model([store], tmp_path / "run", config, DistributedContext(torch.device("cpu"))))

    generator = CaptionGenerator(model.network, calibrator=model.calibrator)
    ood_features = ImageFeatures(100, 50, make_detections(("dog", LEFT)), make_embedding())
    requests = [
        CaptionRequest(replace(ood_features, embedding=make_in_distribution_embedding(0))),
        CaptionRequest(ood_features),
        CaptionRequest(ood_features, top_detections=TopDetectionConstraints(1)),
    ]
    in_distribution, out_of_distribution, constrained = generator.generate_captions(requests)
    if validation_count < 200:
        assert in_distribution.confidence is None
        assert out_of_distribution.confidence is None
        assert not out_of_distribution.doubtful
        return
    assert in_distribution.confidence > 0
    assert out_of_distribution.text == NO_SCENE_CAPTION
    assert out_of_distribution.mentions == ()
    assert out_of_distribution.confidence == 0
    assert out_of_distribution.doubtful
    assert constrained.mentions
