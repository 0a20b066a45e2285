import json
from collections import Counter

import pytest
from factories import make_annotation

from nbt import NbtError
from nbt.data.annotations import ImageAnnotation
from nbt.data.splits import (
    PAPER_HELD_OUT,
    Split,
    assign_seeded_split,
    build_novel_split,
    build_robust_split,
    read_split,
    write_split,
)
from nbt.text.lexicon import Lexicon

LEXICON = Lexicon.load()


def test_read_split_reads_paper_layouts(tmp_path):
    robust = {"train_id": [{"img_id": 1}], "val_id": [{"img_id": 2}], "test_id": [{"img_id": 3}, {"img_id": 4}]}
    novel = {"train": {"1": 1}, "val": {}, "val_train": {"2": 1}, "test": {"3": 1}, "test_train": {"3": 1, "4": 1}}
    for kind, document, held_out in [("robust", robust, ()), ("novel", novel, PAPER_HELD_OUT)]:
        (tmp_path / "split.json").write_text(json.dumps(document))
        split = read_split(tmp_path / "split.json")
        assert (split.kind, split.held_out) == (kind, held_out)
        assert split.ids == {"train": {"1"}, "val": {"2"}, "test": {"3", "4"}}


def test_read_split_rejects_missing_file_and_overlap(tmp_path):
    with pytest.raises(NbtError, match=r"No such file.*jiasenlu/NeuralBabyTalk"):
        read_split(tmp_path / "split.json")
    (tmp_path / "split.json").write_text(json.dumps({"train": [1], "val_train": [], "test_train": [1]}))
    with pytest.raises(NbtError, match="ID 1 is in both train and test"):
        read_split(tmp_path / "split.json")


def test_robust_split_holds_out_rarest_pairs_up_to_half_a_category(tmp_path):
    groups = [("zebra", "dog", 1), ("cat", "horse", 4), ("cat", "dog", 12), ("horse", "dog", 11)]
    annotations = []
    for first, second, count in groups:
        caption = f"A {first} and a {second}."
        annotations += [make_annotation(f"{first}-{second}-{index}", caption, first, second) for index in range(count)]
    split = build_robust_split(annotations, LEXICON)
    assert split.ids["val"] | split.ids["test"] == {f"cat-horse-{index}" for index in range(4)}
    assert [len(ids) for ids in split.ids.values()] == [24, 1, 3]
    write_split(split, tmp_path / "split.json")
    assert read_split(tmp_path / "split.json") == split


def test_novel_split_excludes_mentioned_categories(tmp_path):
    annotations = [
        make_annotation("1", "Two puppies."),
        make_annotation("2", "A hot dog.", "dog"),
        make_annotation("3", "A dog.", split="test"),
    ]
    split = build_novel_split(annotations, ["dog"], LEXICON)
    assert split.ids == {"train": {"2"}, "val": set(), "test": {"3"}}
    write_split(split, tmp_path / "split.json")
    assert read_split(tmp_path / "split.json") == split
    with pytest.raises(NbtError, match="no category is named yeti"):
        build_novel_split(annotations, ["yeti"], LEXICON)


def test_seeded_split_samples_only_available_images_in_any_order():
    annotations = [ImageAnnotation.from_captions(str(index), "", "", ("x",)) for index in range(60)]
    ids_with_image = {str(index) for index in range(40)}

    def assign_splits(ordered, seed):
        return {annotation.id: annotation.split for annotation in assign_seeded_split(ordered, ids_with_image, seed)}

    splits = assign_splits(annotations, 0)
    assert Counter(splits[image_id] for image_id in ids_with_image) == {"train": 32, "val": 4, "test": 4}
    assert Counter(splits.values())["train"] == 52
    assert splits == assign_splits(annotations[::-1], 0) != assign_splits(annotations, 1)


def test_move_to_val_rejects_test_ids():
    split = Split("standard", {"train": frozenset("12"), "val": frozenset(), "test": frozenset("3")})
    assert split.move_to_val(frozenset("1")).ids == {"train": {"2"}, "val": {"1"}, "test": {"3"}}
    with pytest.raises(NbtError, match="cannot move 3 to val"):
        split.move_to_val(frozenset("3"))
