import pytest

from nbt import NbtError
from nbt.text.lexicon import Lexicon, get_default_lexicon


@pytest.mark.parametrize(
    ("caption", "expected_objects"),
    [
        ("Two Puppies eat hot dogs.", [("puppy", True), ("hot dog", True)]),
        ("A train station by a baseball field", []),
        ("A train on the train tracks", [("train", False)]),
        ("An orange shirt and an orange", [("orange", False)]),
        ("An orange and white cat", [("cat", False)]),
        ("An apple and an orange on a plate", [("apple", False), ("orange", False)]),
        ("A man skis past people on skis", [("man", False), ("person", True), ("skis", True)]),
        ("A white sheep near a herd of sheep", [("sheep", False), ("sheep", True)]),
        ("A baby elephant and a teddy bear", [("baby elephant", False), ("teddy bear", False)]),
        ("The woman's knives", [("woman", False), ("knife", True)]),
    ],
)
def test_parse_finds_object_names_and_plurality(caption, expected_objects):
    tokens = get_default_lexicon().parse_caption(caption)
    assert [(token.name, token.plural) for token in tokens if token.name] == expected_objects


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_load_reads_common_encodings_and_separators(tmp_path, encoding):
    path = tmp_path / "names.txt"
    path.write_bytes("Person,  Child , children,people,\r\n\r\ncell phone; iPhone\r\ncafé\tbar\r\n".encode(encoding))
    expected = {"person": ["person", "child"], "cell phone": ["cell phone", "iphone"], "café": ["café", "bar"]}
    assert Lexicon.load(path).categories == expected


def test_load_rejects_an_empty_file(tmp_path):
    (tmp_path / "names.txt").write_text("\n")
    with pytest.raises(NbtError, match="lists no category"):
        Lexicon.load(tmp_path / "names.txt")
