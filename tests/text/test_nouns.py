import numpy as np
import pytest

from nbt.text.english import replace_indefinite_article
from nbt.text.lexicon import get_default_lexicon
from nbt.text.nouns import NOUNS_PATH, OBJECT_ROOT, SCENE_ROOT, get_default_taxonomy, read_taxonomy


@pytest.fixture
def taxonomy(tmp_path):
    path = tmp_path / "nouns.txt"
    lines = ["# A comment.", "object: animal, stuff~", "animal: dog, otter|sea otter", "dog: beagle"]
    path.write_text("\n".join([*lines, "stuff: bread*|loaf, jeans+", "scene: beach"]))
    return read_taxonomy(path)


def test_read_taxonomy_parses_synonyms_and_countability(taxonomy):
    assert taxonomy.nouns["otter"].build_phrases() == ["an otter", "a sea otter"]
    assert taxonomy.nouns["bread"].build_phrases() == ["bread", "loaf"]
    assert taxonomy.nouns["jeans"].countability == "plural"
    assert taxonomy.object_names == ["animal", "dog", "otter", "beagle", "bread", "jeans"]


def test_sum_subtrees_includes_indirect_hyponyms(taxonomy):
    probabilities = np.zeros(len(taxonomy.names))
    probabilities[[taxonomy.indices["beagle"], taxonomy.indices["otter"]]] = 0.25, 0.75
    masses = dict(zip(taxonomy.names, taxonomy.sum_subtrees(probabilities), strict=True))
    expected = {"animal": 1, "dog": 0.25, "beagle": 0.25, "otter": 0.75}
    assert {name: mass for name, mass in masses.items() if mass} == expected


def test_map_categories_maps_hyponyms_to_their_category(taxonomy):
    noun_categories = taxonomy.map_categories({"dog"})
    assert (noun_categories["beagle"], noun_categories["otter"]) == ("dog", "otter")
    assert not noun_categories.keys() & {"dog", "beach", "stuff"}


def test_default_taxonomy_is_a_tree_with_all_coco_categories():
    taxonomy = get_default_taxonomy()
    lines = [line for line in NOUNS_PATH.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    assert len(taxonomy.names) == sum(line.count(", ") + 1 for line in lines)
    for name in taxonomy.names:
        assert taxonomy.nouns[taxonomy.list_ancestors(name)[-1]].hypernym in {OBJECT_ROOT, SCENE_ROOT}
    assert get_default_lexicon().categories.keys() <= set(taxonomy.object_names)


@pytest.mark.parametrize(
    ("words", "expected"),
    [("a", "some"), ("a warm brown", "some warm brown"), ("a slice of", "a slice of"), ("the", "the"), ("", "")],
)
def test_replace_indefinite_article_changes_only_the_nouns_own_article(words, expected):
    assert replace_indefinite_article(words.split()) == expected.split()
