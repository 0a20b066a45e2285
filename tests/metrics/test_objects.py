import pytest
from factories import make_annotation

from nbt import NbtError
from nbt.metrics.objects import compute_chair, compute_object_recall, find_present_categories, load_chair_finder
from nbt.text.lexicon import get_default_lexicon

LEXICON = get_default_lexicon()


def test_chair_matches_worked_example():
    records = [make_annotation("1", "A man with a pet.", "dog"), make_annotation("2", "A street.", "motorcycle")]
    present = [find_present_categories(record, LEXICON.find_object_mentions) for record in records]
    assert present == [{"person", "dog"}, {"motorcycle"}]
    captions = ["A woman, a cat, a cat and two puppies.", "A bike by the bus stop."]
    metrics = compute_chair(captions, present, LEXICON.find_object_mentions)
    assert [metric.value for metric in metrics.values()] == pytest.approx([50, 100 * 2 / 5, 5 / 2])


def test_chair_finder_applies_published_bigram_rules(tmp_path):
    lines = ["person, baby, man, people", "elephant", "dog", "hot dog", "train", "chair, seat", "toilet", "wine glass"]
    (tmp_path / "words.txt").write_text("\n".join(lines))
    find_objects = load_chair_finder(tmp_path / "words.txt")
    caption = "Men, people and baby elephants with hot dogs and wine glasses on train tracks by a train station seat"
    expected = ["person", "person", "elephant", "hot dog", "wine glass", "train", "chair"]
    assert find_objects(caption) == [{category} for category in expected]
    assert find_objects("A toilet with its seat up") == [{"toilet"}]


def test_chair_finder_names_source_of_missing_file(tmp_path):
    with pytest.raises(NbtError, match="LisaAnne/Hallucination"):
        load_chair_finder(tmp_path / "missing.txt")


def test_object_recall_matches_worked_example():
    recall = compute_object_recall(
        ["A puppy and a kite.", "A road."], [{"dog", "cat"}, {"bus"}], LEXICON.find_object_mentions
    )
    assert recall.value == pytest.approx(100 / 3)
