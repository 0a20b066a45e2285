"""The scripts that score the shipped model, and the published id lists."""

import json
import shutil

import numpy as np
import pytest
from factories import ROOT

from nbt import NbtError
from nbt.data.prepare import prepare_store
from nbt.data.readers.factory import read_annotations
from nbt.io.files import read_ids
from nbt.io.images import load_image
from nbt.runtime.device import select_device
from nbt.runtime.distributed import DistributedContext
from nbt.vision.extractor import FeatureExtractorConfig


def read_published_ids(name):
    return read_ids(ROOT / f"eval/ids/{name}.txt")


@pytest.mark.parametrize(
    ("list_name", "report_name", "count_key"),
    [
        ("karpathy_test", "quality_test", "photos"),
        ("karpathy_val", "quality_val", "photos"),
        ("karpathy_test", "standard", "images"),
        ("robust_test", "robust", "images"),
        ("novel_test", "novel", "images"),
        ("flickr30k_test", "flickr30k", "images"),
        ("detector_val", "detector", "photos"),
    ],
)
def test_id_list_has_the_size_of_its_published_report(read_published_report, list_name, report_name, count_key):
    assert len(read_published_ids(list_name)) == read_published_report(report_name)[count_key]


def test_id_lists_keep_the_test_images_out_of_tuning(read_published_report):
    development_ids = read_published_ids("karpathy_val") | read_published_ids("tuning")
    assert len(development_ids) == read_published_report("precision")["images"]
    assert development_ids.isdisjoint(read_published_ids("karpathy_test"))


def test_select_listed_images_returns_only_the_listed_ids(import_script, coco):
    annotations, image_paths = import_script("karpathy").select_listed_images(coco, {"4"}, "val")
    assert [annotation.id for annotation in annotations] == ["4"]
    assert image_paths == [str(coco / "val2014/COCO_val2014_000000000004.jpg")]


@pytest.mark.parametrize(
    ("image_id", "subset"),
    [("99", None), ("5", None), ("1", None), ("2", "val")],
    ids=["unknown", "no file", "one reference", "other subset"],
)
def test_select_listed_images_refuses_an_id_that_cannot_be_scored(import_script, coco, image_id, subset):
    with pytest.raises(NbtError, match=f"ids {image_id} are not images"):
        import_script("karpathy").select_listed_images(coco, {"3", image_id}, subset)


def test_select_available_images_requires_five_references(import_script, coco):
    select_available_images = import_script("karpathy").select_available_images
    annotations, _ = select_available_images(coco, "val")
    assert [annotation.id for annotation in annotations] == ["3", "4"]
    with pytest.raises(NbtError, match="no image of the test split"):
        select_available_images(coco, "test")


def test_quality_selects_the_published_ids_by_default(run_script, coco):
    with pytest.raises(SystemExit, match=min(read_published_ids("karpathy_test"))):
        run_script("quality", coco, "--split", "test")


@pytest.mark.skipif(not shutil.which("java"), reason="pycocoevalcap's tokenizer needs Java")
def test_quality_writes_the_keys_of_the_published_report(
    run_script, import_script, read_published_report, coco, tmp_path, monkeypatch
):
    synthetic_ood = import_script("synthetic_ood")
    blank_images = [next(synthetic_ood.generate_ood_images(1, seed=0))]
    monkeypatch.setattr(synthetic_ood, "generate_ood_images", lambda *_: blank_images)
    shutil.copytree(coco, tmp_path / "coco")
    (tmp_path / "coco/chair_synonyms.txt").write_text("cat, kitten\ncup\n")
    (tmp_path / "ids.txt").write_text("3\n4\n")
    output_path = tmp_path / "report.json"

    output = run_script("quality", tmp_path / "coco", "--ids", tmp_path / "ids.txt", "--out", output_path)

    report = json.loads(output_path.read_text())
    published = read_published_report("quality_val")
    assert json.loads(output) == report
    assert report["photos"] == 2
    assert report.keys() == published.keys()
    # No caption has a plural or a gender.
    undefined_metrics = {"Count accuracy", "Box accuracy, plurals' further boxes", "Contradicted genders"}
    for section in ("default", "no consensus", "no-ground-objects", "confidence"):
        assert report[section].keys() == published[section].keys() - undefined_metrics
    assert report["by kind of scene"]["animals"].keys() == published["by kind of scene"]["animals"].keys()
    assert report["pictures without a scene"] == {"blank": {"no scene": 1, "low confidence": 0, "confident": 0}}


def test_compute_gender_metrics_counts_only_contradicting_references(import_script):
    hypotheses = ["A man.", "A man.", "Two women.", "A girl.", "A person."]
    references = [["A woman and her dog."], ["A skier."], ["A lady.", "A man."], ["A woman."], ["A man."]]
    metrics = import_script("quality").compute_gender_metrics(hypotheses, references)
    assert (metrics["Gendered captions"].value, metrics["Contradicted genders"].value) == (80, 25)


def test_compute_auroc_counts_a_tie_as_half(import_script):
    compute_auroc = import_script("quality").compute_auroc
    scores = np.array([0.9, 0.5, 0.5, 0.1])
    assert compute_auroc(scores, np.array([True, True, False, False])) == 0.875
    assert compute_auroc(scores, np.ones(4, bool)) is None


def test_generate_ood_images_is_determined_by_its_seed(import_script, read_published_report):
    def render_pixels(seed):
        images = import_script("synthetic_ood").generate_ood_images(1, seed)
        return {image_type: image.tobytes() for image_type, image in images}

    pixels = render_pixels(seed=1)
    assert list(pixels) == list(read_published_report("quality_test")["pictures without a scene"])
    assert render_pixels(seed=1) == pixels
    assert render_pixels(seed=2) != pixels


def test_steering_satisfies_both_constraints(run_script, read_published_report, coco, tmp_path):
    store_path = tmp_path / "coco.h5"
    annotations = read_annotations([coco / "dataset_coco.json"])
    val_annotations = [annotation for annotation in annotations if annotation.split == "val"]
    context = DistributedContext(select_device("cpu"))
    assert not list(prepare_store(val_annotations, coco, store_path, FeatureExtractorConfig(), context))

    report = json.loads(run_script("steering", store_path))

    for name, published in read_published_report("steering").items():
        assert report[name].keys() == published.keys()
        assert report[name]["obeyed (%)"] == 100
    assert report["unseen label"]["photos"] == 2


def test_measure_detector_scores_boxes_in_pixels(import_script, read_published_report, captioner, coco):
    script = import_script("detector")
    ground_truth = script.COCO()
    ground_truth.dataset = json.loads((coco / "annotations/instances_val2014.json").read_text())
    for annotation_id, annotation in enumerate(ground_truth.dataset["annotations"], 1):
        _, _, width, height = annotation["bbox"]
        annotation.update(id=annotation_id, area=width * height)
    ground_truth.createIndex()
    images = {4: load_image(coco / "val2014/COCO_val2014_000000000004.jpg")}

    measurements = script.measure_detector(captioner.extractor.detector, images, ground_truth)

    assert measurements.keys() == read_published_report("detector")["variants"][0].keys() - {"side"}
    assert measurements["AP50"] == 100
