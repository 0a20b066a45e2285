"""Open-vocabulary decoding, with the shipped model and edited detections."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from factories import EXAMPLES, make_detections
from PIL import Image, ImageDraw, ImageFont

from nbt import CaptionRequest
from nbt.decoding.constraints import RegionConstraint, SearchSpace, build_search_space
from nbt.decoding.generation import CaptionGenerator
from nbt.decoding.logits_processors import PersonBackoffProcessor, SlotLogits
from nbt.decoding.medium import describe_medium, is_medium_caption
from nbt.decoding.person_tables import build_person_tables
from nbt.decoding.vocabulary_filter import VocabularyFilter
from nbt.decoding.word_evidence import WordEvidence
from nbt.vision.naming.classifier import DRAWING, Medium, get_default_classifier

BOX = (0.1, 0.1, 0.9, 0.9)


@pytest.fixture(scope="module")
def vocabulary(captioner):
    return captioner.model.network.vocabulary


@pytest.fixture(scope="module")
def caption_as(captioner):
    """A function that captions the example cat as if it had been detected with another label."""
    features = captioner.detect(EXAMPLES / "cat.jpg")

    def caption_label(label, **options):
        return captioner.caption(replace(features, detections=make_detections((label, BOX))), **options)

    return caption_label


def list_mentions(caption):
    return [(mention.text.lower(), mention.label) for mention in caption.mentions]


@pytest.mark.parametrize(("label", "category"), [("otter", "otter"), ("accordion", "accordion"), ("beagle", "dog")])
def test_caption_names_noun_with_its_category(caption_as, label, category):
    caption = caption_as(label)
    assert list_mentions(caption) == [(label, category)]
    assert f"<{category}>" in caption.template
    assert not caption.mentions[0].plural


def test_caption_gives_mass_noun_no_indefinite_article(caption_as):
    words = caption_as("bread").text.lower().rstrip(".").split()
    assert words[words.index("bread") - 1] not in {"a", "an"}


def test_avoid_overrides_subject_and_generalizes_hyponym(caption_as):
    assert not caption_as("otter", avoid="otter").mentions
    assert not caption_as("beagle", avoid="dog").mentions
    assert [mention.label for mention in caption_as("beagle", avoid="beagle", mention="dog").mentions] == ["dog"]


def test_trained_model_is_not_overridden_by_zero_shot_evidence(captioner, vocabulary):
    network = captioner.model.network
    network = network.copy_with_vocabulary(vocabulary.merge_vocabulary(vocabulary), network.name_vectors)
    features = captioner.detect(Image.new("RGB", (640, 480), "white"))
    request = CaptionRequest(
        replace(features, detections=make_detections(("beagle", BOX), ("otter", (0, 0, 0.1, 0.1))))
    )
    space = build_search_space(request, network, VocabularyFilter())
    assert (space.regions.labels, space.constraints) == (("dog", "otter"), ())
    (caption,) = CaptionGenerator(network).generate_captions([request])
    assert not is_medium_caption(caption)
    assert is_medium_caption(captioner.caption(request.features))


def test_mention_of_hypernym_selects_hyponym(caption_as):
    assert list_mentions(caption_as("cobra", mention="snake")) == [("cobra", "cobra")]


def test_confidence_is_low_when_the_subject_is_wrong(caption_as):
    assert caption_as("accordion").confidence < 0.1 < caption_as("cat").confidence


def test_word_evidence_penalizes_absent_settings_and_second_names(captioner, vocabulary):
    embedding = captioner.detect(EXAMPLES / "coffee.jpg").zero_shot_embedding
    evidence = WordEvidence(vocabulary, get_default_classifier())
    assert evidence.add_evidence(SearchSpace(make_detections()), embedding).word_penalties is None
    assert evidence.add_evidence(SearchSpace(make_detections()), embedding, True).word_penalties.min() < 0
    space = SearchSpace(make_detections(("espresso", BOX)), (RegionConstraint((0,), count=1),), subject="espresso")
    space = evidence.add_evidence(space, embedding)
    penalties = dict(zip(vocabulary.words, space.word_penalties, strict=True))
    assert penalties["beach"] < penalties["saucer"] <= penalties["on"] == 0
    assert penalties["white"] < penalties["small"] < penalties["sitting"] == 0
    assert penalties["coffee"] < 0
    assert penalties["bunch"] < 0
    assert vocabulary.word_ids["coffee"] in space.subject_word_ids


@pytest.mark.parametrize(
    ("probabilities", "is_female_supported", "expected"),
    [
        ({"woman": 0.98, "man": 0.02}, True, "woman"),
        ({"woman": 0.98, "man": 0.02}, False, "person"),
        ({"woman": 0.6, "man": 0.4}, True, "person"),
        ({"boy": 0.5, "girl": 0.5}, True, "child"),
        ({"boy": 0.5, "man": 0.5}, True, "person"),
        ({"skier": 0.8, "man": 0.1, "woman": 0.1}, True, "skier"),
    ],
)
def test_person_backoff_generalizes_uncertain_gender_and_age(vocabulary, probabilities, is_female_supported, expected):
    names = apply_person_backoff(vocabulary, probabilities, is_female_supported)
    assert vocabulary.names[names.argmax()] == expected
    assert names.exp().sum() == pytest.approx(1)


def test_person_backoff_penalizes_person_after_gendered_name(vocabulary):
    names = apply_person_backoff(vocabulary, {"woman": 0.6, "man": 0.4}, True, vocabulary.get_slot_id("man", False))
    assert names.exp().sum() < 0.05


def apply_person_backoff(vocabulary, probabilities, is_female_supported, previous_token_id=0):
    names = torch.full((1, len(vocabulary.names)), -1e4)
    for name, probability in probabilities.items():
        names[0, vocabulary.name_ids[name]] = torch.tensor(probability).log()
    zero = torch.zeros(1, dtype=torch.long)
    constraints = SimpleNamespace(
        allowed_names=torch.ones(1, 1, len(vocabulary.names), dtype=torch.bool),
        supported_genders=torch.tensor([[True, is_female_supported]]),
    )
    processor = PersonBackoffProcessor(constraints, build_person_tables(vocabulary, torch.device("cpu")))
    logits = SlotLogits(zero, zero, torch.zeros(1, 2), names)
    processor.process_slots(SimpleNamespace(request_indices=zero, tokens=torch.tensor([[previous_token_id]])), logits)
    return logits.names


def test_caption_names_a_page_of_text(captioner):
    page = Image.new("RGB", (600, 800), "white")
    text = "\n".join(["The quarterly report describes the results of each department."] * 30)
    ImageDraw.Draw(page).text((40, 40), text, "black", ImageFont.load_default(17))
    caption = captioner.caption(page)
    assert (caption.text, caption.mentions) == ("A page of text.", ())


def test_describe_medium_keeps_the_box_of_a_drawings_subject(caption_as, vocabulary):
    original = caption_as("otter")
    caption = describe_medium(original, Medium(DRAWING, 0.9), vocabulary)
    assert (caption.text, caption.template) == ("A drawing of an otter.", "A drawing of an <otter>.")
    (mention,) = caption.mentions
    assert (caption.text[slice(*mention.span)], mention.boxes) == ("otter", original.mentions[0].boxes)
