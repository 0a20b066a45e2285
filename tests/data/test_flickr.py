import numpy as np
import pytest
from factories import write_flickr30k, write_store

from nbt import NbtError
from nbt.data.readers.factory import read_annotations
from nbt.data.store import FeatureStore


def test_entities_links_head_nouns_to_boxes(tmp_path):
    annotation = read_annotations([write_flickr30k(tmp_path)])[0]
    assert [(phrase.caption, annotation.get_head_noun(phrase), phrase.boxes) for phrase in annotation.phrases] == [
        (caption, *head) for caption in (0, 1) for head in [("tabby", (0,)), ("eyes", (1, 2))]
    ]
    assert annotation.ground_truth.labels == ("tabby", "eye", "eye")
    np.testing.assert_allclose(
        annotation.ground_truth.xyxy[:2] * [451, 300, 451, 300], [[0, 0, 451, 300], [130, 80, 210, 150]], 1e-5
    )


def test_entities_phrases_survive_store_round_trip(tmp_path):
    path = write_flickr30k(tmp_path)
    (tmp_path / "Sentences/1.txt").write_text("Another sentence altogether .")
    annotations = read_annotations([path])
    assert (annotations[1].phrases, annotations[1].has_box_annotations) == ((), False)
    with FeatureStore(write_store(tmp_path / "store.h5", [], annotations)) as store:
        assert [annotation.phrases for annotation in store.records] == [
            annotation.phrases for annotation in annotations
        ]


@pytest.mark.parametrize(
    ("file", "text"), [("Annotations/2.xml", "<annotation>"), ("Sentences/2.txt", "[/EN#1/a A cat")]
)
def test_entities_error_names_damaged_file(tmp_path, file, text):
    path = write_flickr30k(tmp_path)
    (tmp_path / file).write_text(text)
    with pytest.raises(NbtError, match=file):
        read_annotations([path])


def test_flickr8k_lists_assign_splits(tmp_path):
    lines = ["a.jpg#0\tA dog , wet .", 'a.jpg#1\t" Stop " sign', "a.jpg.1#0\tNo image", "b.jpg#0\tB", "c.jpg#0\tC"]
    (tmp_path / "Flickr8k.token.txt").write_text("\n".join(lines))
    for subset, name in {"train": "a.jpg", "dev": "b.jpg", "test": "c.jpg"}.items():
        (tmp_path / f"Flickr_8k.{subset}Images.txt").write_text(f"{name}\n")
    annotations = read_annotations([tmp_path / "Flickr8k.token.txt"])
    assert [(annotation.id, annotation.split) for annotation in annotations] == [
        ("a.jpg", "train"),
        ("b.jpg", "val"),
        ("c.jpg", "test"),
    ]
    assert annotations[0].captions == ("A dog , wet .", '" Stop " sign')
    (tmp_path / "Flickr_8k.testImages.txt").unlink()
    with pytest.raises(NbtError, match="testImages"):
        read_annotations([tmp_path / "Flickr8k.token.txt"])


def test_entities_without_matching_caption_fails_only_if_requested(tmp_path):
    write_flickr30k(tmp_path)
    path = tmp_path / "other.json"
    path.write_text('{"dog.jpg": "A dog."}')
    assert not read_annotations([path])[0].has_box_annotations
    with pytest.raises(NbtError, match="has none of the 1 captions"):
        read_annotations([path], entities=tmp_path)
