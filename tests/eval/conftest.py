import importlib
import json
import runpy
import sys

import pytest
from factories import ARCHS, ROOT, write_coco


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    """A COCO directory with split files and tiny configs. Images 1, 3 and 6 to 8 show a cat; 2 and 4 show a cup."""
    directory = tmp_path_factory.mktemp("coco")
    karpathy_path = write_coco(directory, copies=4)
    karpathy = json.loads(karpathy_path.read_text())
    for image in karpathy["images"][-2:]:
        image["split"] = "test"
    karpathy_path.write_text(json.dumps(karpathy))

    robust_split = {}
    for key, image_ids in {"train_id": [1, 2, 5], "val_id": [3, 6], "test_id": [4, 7, 8]}.items():
        robust_split[key] = [{"img_id": image_id} for image_id in image_ids]
    (directory / "split_robust_coco.json").write_text(json.dumps(robust_split))
    novel_split = {"train": [1, 2, 5], "val_train": [3, 6], "test_train": [4, 7, 8], "held_out": ["cup"]}
    (directory / "split_noc_coco.json").write_text(json.dumps(novel_split))

    for arch in ARCHS:
        (directory / f"{arch}.yaml").write_text(
            f"learning_rate: 0.01\nvalidations: 1\ndata: {{min_word_count: 1}}\nmodel: {{hidden: 16, arch: {arch}}}"
        )
    return directory


@pytest.fixture
def import_script(monkeypatch):
    """Return a function that imports a module of eval/ by name."""
    monkeypatch.syspath_prepend(ROOT / "eval")
    return importlib.import_module


@pytest.fixture
def run_script(import_script, captioner, monkeypatch, capsys):
    """Return a function that runs a script of eval/ in-process, on the shared extractor, and returns its stdout."""
    monkeypatch.setattr("nbt.vision.extractor.FeatureExtractor", lambda *_: captioner.extractor)

    def run_main(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / f"eval/{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run_main


@pytest.fixture
def read_published_report():
    """Return a function that reads a report of eval/results by name."""
    return lambda name: json.loads((ROOT / f"eval/results/{name}.json").read_text())
