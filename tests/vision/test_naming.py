from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from factories import EXAMPLES, LEFT, RIGHT, TOP, make_detections

from nbt.io.hub import resolve_model_directory
from nbt.io.images import load_image
from nbt.structures import compute_box_iou
from nbt.text.nouns import get_default_taxonomy
from nbt.vision.detectors.factory import load_detector
from nbt.vision.extractor import FeatureExtractor
from nbt.vision.naming.classifier import ENCODER_NAME, ZeroShotClassifier, get_default_classifier
from nbt.vision.naming.namer import RegionNamer
from nbt.vision.naming.pooling import MaskedAttentionPooling

TAXONOMY = get_default_taxonomy()
CATEGORIES = ["person", "dog", "zebra", "banana", "bench"]
COFFEE_CUP_BOX = np.array([[0.29, 0.05, 0.69, 0.7]])


def make_logits(probabilities):
    """Build logits whose softmax is `probabilities`, a mapping from nouns."""
    logits = np.full(len(TAXONOMY.names), -30, np.float32)
    for noun, probability in probabilities.items():
        logits[TAXONOMY.indices[noun]] = np.log(probability)
    return logits


class IdentityClassifier(ZeroShotClassifier):
    """Treats each embedding as the logits themselves."""

    def __init__(self):
        table = {"nouns": np.zeros((1, 1)), "media": np.zeros((1, 1)), "logit_scale": 1, "logit_bias": 0}
        super().__init__(TAXONOMY, table)

    def compute_logits(self, embeddings):
        return embeddings


def run_namer(image_probabilities, detections, region_probabilities, subject_boxes=(LEFT,)):
    """Return the confident labels after naming, and the number of calls to the noun detector."""
    region_logits = np.array(list(map(make_logits, region_probabilities))).reshape(len(detections), len(TAXONOMY.names))
    pooling = SimpleNamespace(pool_regions=lambda *_: region_logits)
    locate = Mock(side_effect=lambda _, noun: make_detections(*((noun, box) for box in subject_boxes)))
    namer = RegionNamer(CATEGORIES, IdentityClassifier(), pooling, SimpleNamespace(locate_label=locate))
    embedding = SimpleNamespace(global_embedding=make_logits(image_probabilities))
    named = namer.name_regions(None, embedding, detections)
    labels = [label for label, score in zip(named.labels, named.scores, strict=True) if score >= 0.8]
    return sorted(labels), locate.call_count


@pytest.fixture(scope="module")
def siglip_extractor(captioner):
    """The default extractor, with SigLIP 2 as its only image encoder."""
    return FeatureExtractor(captioner.extractor.config.apply_overrides(None, ENCODER_NAME), "cpu")


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ({"fox": 0.9, "coyote": 0.1}, "fox"),
        ({"fox": 0.35, "coyote": 0.35, "wolf": 0.3}, "animal"),
        ({"cobra": 0.5, "python": 0.5}, "snake"),
        ({"musician": 0.6, "beach": 0.2, "cello": 0.2}, "cello"),
        ({"lamp": 0.25, "mirror": 0.25, "door": 0.25, "window": 0.25}, None),
    ],
)
def test_find_subject_generalizes_split_evidence(probabilities, expected):
    subject = IdentityClassifier().find_subject(make_logits(probabilities))
    assert (subject and subject.noun) == expected


def test_namer_replaces_contradicted_label_with_located_subject():
    detections = make_detections(("zebra", LEFT), ("zebra", RIGHT), ("bench", TOP))
    regions = [{"tiger": 1}, {"tiger": 1}, {"bench": 0.9, "tiger": 0.1}]
    assert run_namer({"tiger": 0.95, "bench": 0.05}, detections, regions) == (["bench", "tiger"], 1)


def test_namer_keeps_person_whose_region_shows_the_subject():
    detections = make_detections(("person", LEFT))
    regions = [{"cello": 0.99, "person": 0.01}]
    assert run_namer({"cello": 0.9, "person": 0.1}, detections, regions) == (["cello", "person"], 1)


def test_namer_refines_category_without_the_noun_detector():
    detections = make_detections(("dog", LEFT), ("dog", RIGHT))
    assert run_namer({"beagle": 1}, detections, [{"beagle": 1}, {"pug": 1}]) == (["beagle", "dog"], 0)


def test_namer_skips_hypernym_of_confident_detection():
    detections = make_detections(("banana", LEFT))
    assert run_namer({"banana": 0.5, "pear": 0.5}, detections, [{"banana": 1}]) == (["banana"], 0)


def test_namer_skips_weak_subject_beside_confirmed_object():
    detections = make_detections(("dog", RIGHT))
    assert run_namer({"leash": 0.55, "dog": 0.45}, detections, [{"dog": 1}]) == (["dog"], 0)


def test_namer_raises_the_score_of_a_labels_best_box_only():
    detections = make_detections(("dog", LEFT), ("dog", RIGHT), scores=[0.79, 0.78])
    assert run_namer({"dog": 1}, detections, [{"dog": 1}, {"dog": 1}]) == (["dog"], 0)


def test_namer_lowers_the_score_of_an_unsupported_detection():
    detections = make_detections(("dog", LEFT), ("bench", RIGHT), scores=[0.9, 0.9])
    assert run_namer({"dog": 1}, detections, [{"dog": 1}, {"beach": 1}]) == (["dog"], 0)


@pytest.mark.parametrize(("boxes", "count"), [((), 0), ((LEFT, LEFT), 1), ((LEFT, RIGHT), 2)])
def test_namer_adds_one_region_per_distinct_subject_box(boxes, count):
    assert run_namer({"otter": 1}, make_detections(), [], boxes) == (["otter"] * count, 1)


def test_pooling_reproduces_global_embedding_and_isolates_a_region(siglip_extractor):
    embedding = siglip_extractor.extract(EXAMPLES / "astronaut.jpg").embedding
    pooling = MaskedAttentionPooling(resolve_model_directory(ENCODER_NAME))
    whole, flag = pooling.pool_regions(embedding, np.float32([[0, 0, 1, 1], [0, 0, 0.18, 0.6]]))
    expected = embedding.global_embedding.astype(np.float32)
    assert whole @ expected / np.linalg.norm(whole) / np.linalg.norm(expected) > 0.999
    assert TAXONOMY.names[get_default_classifier().compute_logits(flag).argmax()] == "flag"


def test_extractor_names_regions_alike_with_siglip_as_its_encoder(captioner, siglip_extractor):
    features = siglip_extractor.extract(EXAMPLES / "astronaut.jpg")
    assert features.embedding.grid.shape == (14, 14, 768)
    assert np.array_equal(features.embedding.global_embedding, features.zero_shot_embedding)
    assert features.detections.labels == captioner.detect(EXAMPLES / "astronaut.jpg").detections.labels
    assert features.detections.labels[:2] == ("person", "space suit")


def test_default_classifier_has_an_embedding_for_each_noun(captioner):
    logits = get_default_classifier().compute_logits(captioner.detect(EXAMPLES / "cat.jpg").zero_shot_embedding)
    assert logits.shape == (len(TAXONOMY.names),)
    assert "cat" in TAXONOMY.list_ancestors(TAXONOMY.names[logits.argmax()])


def test_owlvit_detector_finds_the_labels_of_a_file(tmp_path):
    labels_path = tmp_path / "labels.txt"
    labels_path.write_text("Coffee cup\nsaucer\nelephant\n")
    detector = load_detector(f"google/owlvit-base-patch32,labels={labels_path}", 512, "cpu")
    (detections,) = detector([load_image(EXAMPLES / "coffee.jpg")])
    confident = detections.select_indices(np.flatnonzero(detections.scores >= 0.8))
    assert set(confident.labels) == {"coffee cup", "saucer"}
    cup_box = confident.xyxy[[confident.labels.index("coffee cup")]]
    assert compute_box_iou(cup_box, COFFEE_CUP_BOX) > 0.5
