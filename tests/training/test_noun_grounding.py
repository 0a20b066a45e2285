import pytest
from factories import LEFT, RIGHT, make_annotation, make_detections, write_store

from nbt.data.splits import Split
from nbt.data.store import FeatureStore
from nbt.data.targets import GroundedCaption
from nbt.text.lexicon import get_default_lexicon
from nbt.text.nouns import get_default_taxonomy
from nbt.training.captioning.examples import RegionSource, partition_stores
from nbt.training.captioning.grounding import build_vocabulary, ground_examples
from nbt.training.captioning.noun_grounding import ground_nouns
from nbt.training.config import TrainConfig
from nbt.vision.extractor import FeatureExtractorConfig

LEXICON = get_default_lexicon()
NOUN_CATEGORIES = get_default_taxonomy().map_categories(LEXICON.categories)


def get_slots(caption):
    return {caption.tokens[step].text: regions for step, regions in caption.regions.items() if regions}


@pytest.mark.parametrize(
    ("phrase", "label", "expected_slots"),
    [
        ("a jet ski", "jet ski", {"jet ski": [1]}),
        ("two bunnies", "rabbit", {"bunnies": [1]}),
        ("some flowers", "tulip", {"flowers": [1]}),
        ("a hill", "tulip", {}),
    ],
)
def test_ground_nouns_matches_phrases_synonyms_and_hypernyms(phrase, label, expected_slots):
    tokens = LEXICON.parse_caption(f"{phrase} near a dog")
    regions = make_detections(("dog", LEFT), (label, RIGHT))
    caption = ground_nouns(GroundedCaption(tokens, {len(tokens) - 1: [0]}), regions, NOUN_CATEGORIES)
    assert get_slots(caption) == {"dog": [0], **expected_slots}


def test_ground_examples_makes_nouns_slots_and_hyponyms_their_category(tmp_path):
    annotations = [make_annotation(split, "A dog sees a tiger.", "dog", split=split) for split in ("train", "val")]
    detections = [make_detections(("beagle", LEFT), ("tiger", RIGHT))] * 2
    extractor_config = FeatureExtractorConfig(noun_detector="google/owlvit-base-patch32")
    path = write_store(tmp_path / "store.h5", annotations, config=extractor_config, detections=detections)
    config = TrainConfig()
    with FeatureStore(path) as store:
        assert (store.read_features(0).zero_shot_embedding == 1).all()
        rows, _ = partition_stores([store], Split.from_annotations(store.records), seed=0)
        grounded, new_labels = ground_examples(rows, RegionSource(config), config, held_out=())
    ((example, (caption,)),) = grounded
    assert example.regions.labels == ("dog", "tiger")
    assert get_slots(caption) == {"dog": [0], "tiger": [1]}

    vocabulary = build_vocabulary(grounded, LEXICON, new_labels, min_count=1)
    assert (vocabulary.get_category("beagle"), vocabulary.categories["koala"]) == ("dog", ["koala"])
    assert vocabulary.plurals[vocabulary.name_ids["bread"]] == "bread"
    assert vocabulary.slot_only_categories.keys() == LEXICON.categories.keys()
