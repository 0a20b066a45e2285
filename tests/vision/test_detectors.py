import json
import sys
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from checkpoint_factories import add_tensor_prefix, save_yolos
from factories import EXAMPLES
from torchvision import models
from torchvision.transforms.functional import to_tensor

from nbt import Captioner, NbtError
from nbt.io.images import load_image
from nbt.vision.detectors.factory import load_detector

CAT = EXAMPLES / "cat.jpg"
SSDLITE = "ssdlite320_mobilenet_v3_large"
BOX = [10, 20, 400, 290]
COCO_INSTANCES = {
    "images": [{"id": 1, "file_name": "cat.jpg"}],
    "categories": [{"id": 5, "name": "ocelot"}],
    "annotations": [{"image_id": 1, "category_id": 5, "bbox": [10, 20, 390, 270]}],
}


def load_on_cpu(name):
    return load_detector(str(name), 512, "cpu")


@pytest.fixture
def caption_cat(captioner, monkeypatch):
    """Caption cat.jpg with the shipped model and a given detector, reusing the session's encoder."""
    monkeypatch.setattr("nbt.vision.extractor.get_encoder_class", lambda _: lambda *_: captioner.extractor.encoder)
    return lambda detector: Captioner.load(device="cpu", detector=str(detector)).caption(CAT)


def test_transformers_detector_names_a_label_outside_coco(caption_cat, tmp_path):
    mention = caption_cat(save_yolos(tmp_path / "yolos", ["N/A", "Snow_Leopard (animal)"])).mentions[0]
    assert (mention.text, mention.label) == ("snow leopard", "snow leopard")
    assert mention.boxes[0] == pytest.approx((225.5, 0, 451, 300))


def test_transformers_detector_needs_class_names(tmp_path):
    directory = save_yolos(tmp_path / "yolos", ["LABEL_0", "LABEL_1"])
    with pytest.raises(NbtError, match="classes have no names"):
        load_on_cpu(directory)
    (tmp_path / "labels.txt").write_text("dog\nlynx\n")
    assert load_on_cpu(f"{directory},labels={tmp_path / 'labels.txt'}").labels == ["dog", "lynx"]


def test_transformers_detector_removes_the_padding_from_boxes(tmp_path):
    directory = save_yolos(tmp_path / "yolos", do_pad=True, pad_size={"height": 128, "width": 128})
    (detections,) = load_on_cpu(directory)([load_image(np.zeros((64, 96, 3), np.uint8))])
    assert detections.xyxy[0] * [96, 64, 96, 64] == pytest.approx([64, 0, 96, 64], abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_transformers_detector_loads_half_precision(tmp_path, dtype):
    (detections,) = load_on_cpu(save_yolos(tmp_path / "yolos", dtype=dtype))([load_image(CAT)])
    assert detections.xyxy[0] == pytest.approx([0.5, 0, 1, 1], abs=0.01)


def test_transformers_detector_names_missing_tensors(tmp_path):
    with pytest.raises(NbtError, match=r"lacks \d+ of the network's tensors \(bbox_predictor"):
        load_on_cpu(add_tensor_prefix(save_yolos(tmp_path / "yolos")))


def test_transformers_detector_reports_an_image_that_it_cannot_resize(tmp_path):
    detector = load_on_cpu(save_yolos(tmp_path / "yolos"))
    with pytest.raises(NbtError, match="failed on this 5000 x 1 image"):
        detector([load_image(np.zeros((1, 5000, 3), np.uint8))])


def test_torchvision_detector_uses_custom_weights_and_labels(caption_cat, tmp_path):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    torch.manual_seed(0)
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=3).eval()
    model.roi_heads.box_predictor.cls_score.bias.data = torch.tensor([0.0, 0, 9])
    torch.save({"model": model.state_dict()}, tmp_path / "own.pth")
    (tmp_path / "labels.txt").write_text("dog\nlynx\n\n")
    with torch.no_grad():
        (expected,) = model([to_tensor(load_image(CAT).image)])

    detector_name = f"torchvision:{name},weights={tmp_path / 'own.pth'}"
    caption = caption_cat(f"{detector_name},labels={tmp_path / 'labels.txt'}")
    assert caption.regions[0].box == pytest.approx(expected["boxes"][0].tolist(), abs=0.1)
    assert {region.label for region in caption.regions} == {"lynx"}
    assert "lynx" in caption.text
    with pytest.raises(NbtError, match=r"own\.pth: does not fit"):
        load_on_cpu(detector_name)


def test_torchvision_detector_lists_the_known_names():
    with pytest.raises(NbtError, match="choose from fasterrcnn"):
        load_on_cpu("torchvision:yolo")


def test_torchvision_detector_aligns_labels_with_published_weights(tmp_path, monkeypatch):
    categories = models.get_model_weights(SSDLITE).DEFAULT.meta["categories"]
    output = {"boxes": torch.tensor([BOX]), "labels": torch.tensor([categories.index("cat")]), "scores": torch.ones(1)}
    model = MagicMock()
    model.eval().to().return_value = [output]
    monkeypatch.setattr(models, "get_model", lambda *_, **__: model)
    label_path = tmp_path / "labels.txt"
    name = f"torchvision:{SSDLITE},labels={label_path}"
    coco_names = [category for category in categories[1:] if category != "N/A"]
    for labels in (coco_names, categories[1:]):
        label_path.write_text("\n".join(labels).replace("cat", "feline"))
        assert load_on_cpu(name)([load_image(CAT)])[0].labels == ("feline",)
    label_path.write_text("dog\ncat")
    with pytest.raises(NbtError, match=r"has 2 labels, but .* 80 of them named"):
        load_on_cpu(name)


@pytest.mark.parametrize("weights_backbone", [None, "DEFAULT"])
def test_torchvision_detector_loads_ssdlite_from_either_backbone(tmp_path, monkeypatch, weights_backbone):
    def build_untrained_backbone(weights, **options):
        return models.mobilenet_v3_large(**options)

    with monkeypatch.context() as patch:
        patch.setattr(models.detection.ssdlite, "mobilenet_v3_large", build_untrained_backbone)
        model = models.get_model(SSDLITE, weights_backbone=weights_backbone, num_classes=2).eval()
    torch.save(model.state_dict(), tmp_path / "own.pth")
    (tmp_path / "labels.txt").write_text("lynx")
    detector = load_on_cpu(f"torchvision:{SSDLITE},weights={tmp_path / 'own.pth'},labels={tmp_path / 'labels.txt'}")
    image = load_image(CAT)
    with torch.no_grad():
        (expected,) = model([to_tensor(image.image)])
    assert detector([image])[0].scores[0] == expected["scores"][0].item()


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("b.csv", "Image;Label;X1;Y1;X2;Y2\nexamples\\CAT.jpg;Ocelot;10;20;400;290\nother/cat.jpg;dog;1;1;5;5"),
        ("b.tsv", "label\tbox\nocelot\t10, 20, 400, 290"),
        ("b.json", json.dumps([{"label": "ocelot", "box": BOX}])),
        ("b.json", json.dumps({"cat": [{"label": "ocelot", "box": BOX}]})),
        ("b.json", json.dumps(COCO_INSTANCES)),
        ("b.jsonl", json.dumps({"image": "cat.jpg", "mentions": [{"label": "ocelot", "boxes": [BOX]}]})),
    ],
)
def test_file_detector_reads_each_layout(caption_cat, tmp_path, file_name, content):
    (tmp_path / file_name).write_text(content)
    caption = caption_cat(tmp_path / file_name)
    assert [(mention.text, mention.boxes) for mention in caption.mentions] == [("ocelot", (tuple(BOX),))]


def test_file_detector_rejects_boxes_that_match_two_images(tmp_path):
    (tmp_path / "b.json").write_text(json.dumps([{"label": "ocelot", "box": BOX}]))
    with pytest.raises(NbtError, match="the same boxes"):
        load_on_cpu(tmp_path / "b.json")([load_image(CAT), load_image(EXAMPLES / "coffee.jpg")])


@pytest.mark.parametrize("name", ["boxes.csv,labels=labels.txt", "facebook/detr-resnet-50,weights=own.pth"])
def test_load_detector_rejects_an_option_that_does_not_apply(name):
    with pytest.raises(NbtError, match="takes no"):
        load_on_cpu(name)


@pytest.mark.skipif(bool(find_spec("detectron2")), reason="detectron2 is installed")
def test_detectron2_detector_explains_how_to_install_it():
    with pytest.raises(NbtError, match=r"conda env create -f environment\.yml"):
        load_on_cpu("detectron2:COCO-Detection/faster_rcnn_R_50_FPN_3x")


@pytest.mark.skipif(bool(find_spec("detectron2")), reason="test_detectron2.py uses the real configs")
@pytest.mark.parametrize(
    ("architecture", "proposal_generator", "cause"),
    [
        ("PanopticFPN", "RPN", "META_ARCHITECTURE is PanopticFPN"),
        ("ProposalNetwork", "RPN", "META_ARCHITECTURE is ProposalNetwork"),
        ("GeneralizedRCNN", "PrecomputedProposals", "NAME is PrecomputedProposals"),
    ],
)
def test_detectron2_detector_rejects_configs_that_detect_no_objects(
    request, monkeypatch, architecture, proposal_generator, cause
):
    detectron2 = MagicMock()
    detectron2.model_zoo.get_config().MODEL = SimpleNamespace(
        META_ARCHITECTURE=architecture, PROPOSAL_GENERATOR=SimpleNamespace(NAME=proposal_generator)
    )
    for submodule in ("", ".config", ".data", ".data.transforms", ".modeling", ".utils.file_io"):
        monkeypatch.setitem(sys.modules, f"detectron2{submodule}", detectron2)
    request.addfinalizer(partial(sys.modules.pop, "nbt.vision.detectors.from_detectron2", None))
    with pytest.raises(NbtError, match=f"{cause}, .*choose a Faster R-CNN"):
        load_on_cpu("detectron2:some/config")
