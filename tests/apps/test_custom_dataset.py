"""From a user's images and captions to a fine-tuned model and its scores."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from factories import EXAMPLES, build_torchrun_command
from PIL import Image, ImageOps

from nbt import Captioner
from nbt.data.store import FeatureStore


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """Twelve crops of the cat, labeled "ocelot", then one unreadable image and one missing image."""
    directory = tmp_path_factory.mktemp("dataset")
    rows = ["file name;caption;label;x1;y1;x2;y2"]
    for index in range(14):
        ImageOps.crop(Image.open(EXAMPLES / "cat.jpg"), (3 * index, index, 0, 0)).save(directory / f"{index}.jpg")
        predicate = "is lurking" if index % 2 else "looks up"
        rows.append(f"{index}.jpg;An ocelot {predicate}.;ocelot;0;0;1;1")
    (directory / "12.jpg").write_text("no image")
    (directory / "13.jpg").unlink()
    (directory / "captions.csv").write_text("\n".join(rows))
    return directory


@pytest.fixture(scope="module")
def store_path(dataset_directory):
    return dataset_directory / "store.h5"


@pytest.fixture(scope="module")
def prepare_result(dataset_directory, store_path):
    """The finished torchrun process that filled the store with two ranks."""
    arguments = ["prepare", dataset_directory / "captions.csv", "--out", store_path, "--device", "cpu"]
    return subprocess.run(build_torchrun_command(*arguments), capture_output=True, text=True)


def test_prepare_fills_store_from_two_ranks_and_skips_bad_images(
    dataset_directory, store_path, prepare_result, captioner
):
    assert prepare_result.returncode == 1
    assert "12.jpg: not an image" in prepare_result.stderr
    assert "annotation-only (train 1): 13.jpg" in prepare_result.stderr
    with FeatureStore(store_path) as store:
        assert store.image_rows.keys() == {f"{index}.jpg" for index in range(12)}
        for name, row in list(store.image_rows.items())[::5]:
            actual = store.read_features(row)
            expected = captioner.detect(dataset_directory / name)
            assert actual.width == expected.width
            np.testing.assert_allclose(actual.embedding.global_embedding, expected.embedding.global_embedding, atol=0.2)


@pytest.mark.usefixtures("prepare_result")
def test_train_teaches_default_model_new_word(store_path, command, captioner, tmp_path):
    (tmp_path / "short.yaml").write_text("{batch_size: 8, validations: 1}")
    options = ["--from", "default", "--config", tmp_path / "short.yaml", "--max-steps", 40]
    assert command("train", store_path, "--out", tmp_path / "run", *options)[0] == 0
    fine_tuned = Captioner.from_extractor(captioner.extractor, tmp_path / "run/model.safetensors")
    cat, coffee = fine_tuned.caption_many([EXAMPLES / "cat.jpg", EXAMPLES / "coffee.jpg"])
    assert cat.text.startswith("An ocelot")
    assert cat.mentions[0].text == "ocelot"
    assert "cup" in coffee.text


@pytest.mark.usefixtures("shared_extractor")
def test_score_matches_directory_captions_to_table(command, cat, tmp_path):
    for name in ("7.jpg", "tabby.jpg"):
        shutil.copy(EXAMPLES / "cat.jpg", tmp_path / name)
    results_path = tmp_path / "results.json"
    references_path = tmp_path / "references.tsv"
    references_path.write_text(f"7.jpg\t{cat.text}\ntabby.jpg\t{cat.text}\n")
    assert command("caption", tmp_path, "--format", "coco", "--out", results_path)[0] == 0
    report = json.loads(command("score", results_path, references_path, "--format", "json", "--no-java")[1])
    assert (report["images"], report["scores"]["BLEU-4"]) == (2, 100)
