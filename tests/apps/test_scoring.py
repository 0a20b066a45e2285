import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from factories import EXAMPLES, ROOT, make_pet_annotation, write_store
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbt import Caption, Mention
from nbt.data.readers.factory import read_annotations
from nbt.io.files import lock_output
from nbt.models.file import load_model, save_model
from nbt.models.provenance import TrainingSet
from nbt.output.formats import OutputFormat, write_captions
from nbt.vision.extractor import FeatureExtractorConfig

TEXTS = {index: f"an image of thing{index} near place{index}" for index in range(1, 25)}
MODEL = ROOT / "tests/fixtures/model_v1.safetensors"
ANIMALS = ["cat", "dog", "horse", "sheep"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_report(command):
    """Run a scoring command that must succeed, and return its JSON report."""

    def run(*arguments):
        status, output, messages = command(*arguments, "--no-java", "--format", "json")
        assert status == 0, messages
        return json.loads(output)

    return run


@pytest.fixture
def store():
    """Two training images, 24 test images, and one annotation-only test record."""
    records = [make_pet_annotation(index, "train") for index in range(2)]
    records += [make_pet_annotation(index, "test") for index in range(24)]
    return write_store(Path("pets.h5"), records, [make_pet_annotation(24, "test")])


def write_json(path, document):
    Path(path).write_text(json.dumps(document))
    return path


def build_entries(texts):
    return [{"image_id": image_id, "caption": text} for image_id, text in texts.items()]


def write_results(texts, path="results.json"):
    return write_json(path, build_entries(texts))


def write_references(texts):
    images = [{"id": image_id} for image_id in texts]
    return write_json("references.json", {"images": images, "annotations": build_entries(texts)})


def write_animal_references(caption_ids, instance_ids):
    """Write COCO files in which N.jpg shows ANIMALS[N - 1] under the given ids. Return the scoring arguments."""

    def list_images(image_ids):
        return [
            {"id": image_id, "file_name": f"{number}.jpg", "width": 100, "height": 100}
            for number, image_id in enumerate(image_ids, 1)
        ]

    texts = {image_id: f"A {animal} stands here." for image_id, animal in zip(caption_ids, ANIMALS, strict=True)}
    write_json("references.json", {"images": list_images(caption_ids), "annotations": build_entries(texts)})
    boxes = [
        {"image_id": image_id, "category_id": index, "bbox": [10, 10, 50, 50]}
        for index, image_id in enumerate(instance_ids)
    ]
    categories = [{"id": index, "name": animal} for index, animal in enumerate(ANIMALS)]
    write_json("boxes.json", {"images": list_images(instance_ids), "annotations": boxes, "categories": categories})
    return "references.json", "--instances", "boxes.json"


def write_animal_results(output_format):
    """Write nbt's own output for the animal images, with one wrong caption of four."""
    captions = []
    for number, animal in enumerate([*ANIMALS[:3], "cow"], 1):
        mention = Mention(animal, (2, 2 + len(animal)), animal, False, 0.9, ((10, 10, 60, 60),))
        captions.append(Caption(f"images/{number}.jpg", 100, 100, f"A {animal} stands here.", "", (mention,)))
    with open("results", "w", newline="") as file:
        write_captions(captions, output_format, file)
    return "results"


def test_score_report_states_what_it_measured(run_report):
    report = run_report("score", write_results(TEXTS), write_references(TEXTS))
    expected = dict.fromkeys(["BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L"], 100) | {"CIDEr": 1000}
    assert report["scores"] == expected
    assert report["intervals"] == {name: [value, value] for name, value in expected.items()}
    assert (report["split"], report["images"], report["coverage"]) == ("all references", 24, 1)
    assert "NLTK" in report["tokenizer"]
    assert {"METEOR", "SPICE"} <= set(report["not_run"])


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\v", "\f", "\u2028", " ||| "])
def test_score_keeps_images_aligned_despite_separator_characters(run_report, separator):
    texts = {image_id: f"{text} café" for image_id, text in TEXTS.items()}
    modified = {**texts, 2: texts[2].replace(" ", separator)}
    assert run_report("score", write_results(modified), write_references(texts))["scores"]["CIDEr"] == 1000
    assert run_report("score", write_results(texts), write_references(modified))["scores"]["CIDEr"] == 1000


def test_score_runs_paired_test_against_baseline(run_report):
    half_empty = {image_id: text if image_id % 2 else "" for image_id, text in TEXTS.items()}
    baseline_path = write_results(half_empty, "baseline.json")
    report = run_report("score", write_results(TEXTS), write_references(TEXTS), "--against", baseline_path)
    (baseline,) = report["against"]
    difference = baseline["lead_of_first"]["ROUGE-L"]
    assert list(difference) == ["value", "low", "high", "p"]
    assert difference["low"] < difference["value"] == 50 < difference["high"]
    assert difference["p"] < 0.01


def test_score_partial_reports_coverage_and_needs_frequencies_for_cider(command, run_report):
    paths = write_results({image_id: TEXTS[image_id] for image_id in (1, 2, 3)}), write_references(TEXTS)
    report = run_report("score", *paths, "--partial")
    assert (report["images"], report["coverage"]) == (3, 0.125)
    assert "CIDEr" not in report["scores"]
    assert "nbt frequencies" in report["not_run"]["CIDEr"]
    assert command("frequencies", paths[1], "--out", "frequencies")[0] == 0
    assert run_report("score", *paths, "--partial", "--frequencies", "frequencies")["scores"]["CIDEr"] == 1000
    assert "3 of its 24 images (12.5%)" in command("score", *paths, "--partial", "--no-java")[1]


@pytest.mark.parametrize(
    ("entries", "references", "cause"),
    [
        ([(1, "a")], {1: "a", 2: "b", 3: "c"}, "no caption for ids 2, 3.*--partial"),
        ([(1, "a"), (2, "a"), (2.0, "b"), ("2", "c")], {1: "a", 2: "b"}, "more than one caption for ids 2"),
        ([(1, "a"), (9, "a")], {1: "a"}, "images 9 are not in the references"),
        ([(9, "a")], {1: "a"}, "none of its 1 images"),
        ([(1, "a"), (2, "a")], {1: "a", 2: " "}, "ids 2 have no references"),
        ([(1, "a"), (2, "a")], {1: "a", 2: "..."}, "ids 2 contain no word"),
        ([(1, None)], {1: "a"}, "image 1 is not text"),
        ([(1, "a " * 6000)], {1: "a"}, "over 10,000 characters"),
        ([], {1: "a"}, "has no captions"),
    ],
)
def test_score_rejects_mismatched_files(command, entries, references, cause):
    write_json("results.json", [{"image_id": image_id, "caption": text} for image_id, text in entries])
    status, output, messages = command("score", "results.json", write_references(references))
    assert (status, output, messages.count("\n")) == (1, "", 1)
    assert re.search(cause, messages)


def test_score_matches_numbered_images_by_file_name(run_report):
    references = write_animal_references([2, 1, 4, 3], [2, 1, 4, 3])
    scores = run_report("score", write_animal_results(OutputFormat.COCO), *references)["scores"]
    assert (scores["BLEU-1"], scores["CHAIRi"]) == (93.75, 25)


@pytest.mark.parametrize("output_format", [OutputFormat.JSONL, OutputFormat.CSV])
def test_score_reads_caption_output_with_boxes(run_report, output_format):
    references = write_animal_references([1, 2, 3, 4], [1, 2, 3, 4])
    scores = run_report("score", write_animal_results(output_format), *references)["scores"]
    assert (scores["BLEU-1"], scores["Box accuracy"]) == (93.75, 75)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations([1, 2, 3, 4]), st.permutations([1, 2, 3, 4]), st.sampled_from(["coco", "jsonl"]))
def test_score_is_invariant_to_shuffled_ids(run_report, caption_ids, instance_ids, output_format):
    results = write_animal_results(OutputFormat(output_format))
    expected = run_report("score", results, *write_animal_references([1, 2, 3, 4], [1, 2, 3, 4]))
    shuffled = run_report("score", results, *write_animal_references(caption_ids, instance_ids))
    assert shuffled["scores"] == expected["scores"]


def test_score_reads_references_as_dictionary(run_report):
    references = write_json("references.json", {"1": ["A cat looks up."], "2": ["A cup of coffee."]})
    report = run_report("score", write_results({1: "A cat looks up.", 2: "A cup of coffee."}), references)
    assert (report["images"], report["scores"]["BLEU-4"]) == (2, 100)


def test_score_does_not_import_torch():
    arguments = ["score", write_results(TEXTS), write_references(TEXTS), "--no-java"]
    program = f"""if True:
        import contextlib, sys
        from nbt_apps.cli.main import main
        with contextlib.suppress(SystemExit):
            main({arguments})
        assert "torch" not in sys.modules
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "BLEU-4" in result.stdout


def test_evaluate_never_scores_annotation_only_record(command, run_report, store):
    assert "has no image for ids test24" in command("evaluate", store, "--model", MODEL)[2]
    arguments = ["evaluate", store, "--model", MODEL, "--partial"]
    report = run_report(*arguments, "--out", "saved.json")
    assert (report["split"], report["images"], report["coverage"]) == ("standard test", 24, 0.96)
    expected = {"BLEU-4": 100, "CHAIRi": 0, "Box accuracy": 100, "F1_all": 100, "Boxes a caption": 1}
    assert expected.items() <= report["scores"].items()
    assert json.loads(Path("saved.json").read_text())[0]["file_name"] == make_pet_annotation(0, "test").file

    (baseline,) = run_report(*arguments, "--constrain", 2, "--against", "saved.json")["against"]
    assert baseline["scores"] == report["scores"]
    assert baseline["lead_of_first"]["Boxes a caption"]["value"] == 1


def test_evaluate_rejects_data_leakage_and_other_encoder(command, store):
    assert "was trained on ids train0, train1" in command("evaluate", store, "--model", MODEL, "--split", "train")[2]
    assert command("split", store, "--hold-out", "Dog", "--out", "novel.json")[0] == 0
    assert "held out" in command("evaluate", store, "--model", MODEL, "--split-file", "novel.json", "--partial")[2]
    config = FeatureExtractorConfig(encoder="some/other")
    other_store = write_store(Path("other.h5"), [make_pet_annotation(0, "test")], config=config)
    assert re.search("some/other.*dinov2-small", command("evaluate", other_store, "--model", MODEL)[2])


def test_evaluate_accepts_own_images_whose_ids_equal_training_ids(command, run_report):
    coco_record = replace(make_pet_annotation(0, "train"), id="9", file="COCO_train2014_000000000009.jpg")
    model = replace(load_model(MODEL), training_set=TrainingSet().add_images([coco_record]))
    save_model(model, Path("model.safetensors"))

    def write_test_store(path, file_name):
        document = {"images": [{"id": 9, "file_name": file_name}], "annotations": build_entries({9: "My own image."})}
        return write_store(Path(path), read_annotations([Path(write_json("own_test.json", document))]))

    assert run_report("evaluate", write_test_store("own.h5", "cat.jpg"), "--model", "model.safetensors")["images"] == 1
    coco_store = write_test_store("coco.h5", coco_record.file)
    assert "was trained on ids 9" in command("evaluate", coco_store, "--model", "model.safetensors")[2]


def test_html_report_is_self_contained_and_escapes_text(command, store, tmp_path):
    for index in range(24):
        shutil.copy(EXAMPLES / "cat.jpg", make_pet_annotation(index, "test").file)
    baseline = write_results({f"test{index}": "A cat." for index in range(24)}, "<img onerror=x>.json")
    options = ["--partial", "--no-java", "--against", baseline, "--report", "page.html", "--images", tmp_path]
    assert command("evaluate", store, "--model", MODEL, *options)[0] == 0
    page = Path("page.html").read_text()
    assert page.count('src="data:image/jpeg') == page.count("src=") == 16
    assert "By category" in page
    assert "<svg" in page
    assert not re.search("https?:|<script|<img onerror", page)

    results = write_results({**TEXTS, 1: "<script>alert(1)</script>"})
    assert command("score", results, write_references(TEXTS), "--no-java", "--report", "page.html")[0] == 0
    assert "&lt;script&gt;alert" in Path("page.html").read_text()


WRITING_COMMANDS = {
    "score": ["score", "results.json", "references.json", "--no-java", "--report"],
    "evaluate-out": ["evaluate", "pets.h5", "--model", MODEL, "--partial", "--no-java", "--out"],
    "evaluate-report": ["evaluate", "pets.h5", "--model", MODEL, "--partial", "--no-java", "--report"],
    "split": ["split", "pets.h5", "--hold-out", "dog", "--out"],
    "frequencies": ["frequencies", "references.json", "--out"],
}


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize("name", WRITING_COMMANDS)
def test_command_rejects_locked_output_before_any_work(command, name):
    write_results(TEXTS)
    write_references(TEXTS)
    with lock_output(Path("output")):
        status, output, messages = command(*WRITING_COMMANDS[name], "output")
    assert (status, output) == (1, "")
    assert "another process is writing it" in messages
    assert not Path("output").exists()


@pytest.mark.parametrize("name", WRITING_COMMANDS)
def test_command_keeps_earlier_output_after_input_error(command, name):
    Path("output").write_text("earlier")
    assert command(*WRITING_COMMANDS[name], "output")[0] == 1
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"output": "earlier"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "same", "--report", "./same"], "two outputs"),
        (["--out", "."], "is a directory"),
        (["--against", "results.json", "--out", "results.json"], "overwrite"),
    ],
)
def test_evaluate_validates_outputs_before_any_work(command, store, options, cause):
    write_results(TEXTS)
    status, output, messages = command("evaluate", store, "--model", MODEL, "--partial", *options)
    assert (status, output) == (1, "")
    assert cause in messages
