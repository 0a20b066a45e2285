"""A small Faster R-CNN, overfitted on the example images. It runs in the environment of environment.yml."""

import numpy as np
import pytest
import torch
from factories import EXAMPLES

from nbt import Captioner, NbtError
from nbt.io.images import load_image
from nbt.structures import compute_box_iou
from nbt.vision.detectors.factory import load_detector

pytest.importorskip("detectron2")

STEP_COUNT = 300
GROUND_TRUTH = {
    "cat": ("cat", [20, 10, 420, 295]),
    "coffee": ("cup", [170, 18, 410, 308]),
    "astronaut": ("astronaut", [20, 15, 365, 510]),
}
# It leaves the device at cuda and the input format at BGR.
SMALL_CONFIG = """
MODEL:
  BACKBONE: {NAME: build_resnet_backbone, FREEZE_AT: 0}
  RESNETS: {DEPTH: 18, RES2_OUT_CHANNELS: 64, NORM: GN, OUT_FEATURES: [res3]}
  PIXEL_STD: [57.0, 57.0, 57.0]
  ANCHOR_GENERATOR: {SIZES: [[48, 80]]}
  RPN: {IN_FEATURES: [res3], POST_NMS_TOPK_TRAIN: 32, POST_NMS_TOPK_TEST: 16}
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [res3], NUM_CLASSES: 3, BATCH_SIZE_PER_IMAGE: 32}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 1, FC_DIM: 128, POOLER_RESOLUTION: 4}
INPUT: {MIN_SIZE_TEST: 96, MAX_SIZE_TEST: 160}
"""


def load_bgr_pixels(image_name):
    return np.array(load_image(EXAMPLES / f"{image_name}.jpg").image)[:, :, ::-1]


def build_training_batch():
    from detectron2.data.transforms import ResizeShortestEdge
    from detectron2.structures import Boxes, Instances

    batch = []
    for class_index, (image_name, (_, box)) in enumerate(GROUND_TRUTH.items()):
        original_pixels = load_bgr_pixels(image_name)
        resize = ResizeShortestEdge(96, 160).get_transform(original_pixels)
        pixels = resize.apply_image(original_pixels)
        boxes = Boxes(torch.tensor(resize.apply_box(np.float32([box]))))
        instances = Instances(pixels.shape[:2], gt_boxes=boxes, gt_classes=torch.tensor([class_index]))
        batch.append({"image": torch.tensor(pixels).permute(2, 0, 1), "instances": instances})
    return batch


@pytest.fixture(scope="module")
def overfitted_detector(tmp_path_factory):
    """Its name for nbt, and its config for detectron2."""
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import get_cfg
    from detectron2.modeling import build_model
    from detectron2.utils.events import EventStorage

    directory = tmp_path_factory.mktemp("rcnn")
    config_path = directory / "small.yaml"
    config_path.write_text(SMALL_CONFIG)
    label_path = directory / "labels.txt"
    label_path.write_text("\n".join(label for label, _ in GROUND_TRUTH.values()))
    config = get_cfg()
    config.merge_from_file(str(config_path))
    config.MODEL.DEVICE = "cpu"
    config.MODEL.WEIGHTS = str(directory / "small.pth")

    batch = build_training_batch()
    torch.manual_seed(0)
    model = build_model(config)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)  # The boxes settle as it decays.
    with EventStorage():
        for _ in range(STEP_COUNT):
            optimizer.zero_grad()
            sum(model(batch).values()).backward()
            optimizer.step()
            scheduler.step()
    DetectionCheckpointer(model, str(directory)).save("small")
    return f"detectron2:{config_path},weights={config.MODEL.WEIGHTS},labels={label_path}", config


def test_detectron2_detector_drives_the_shipped_model(overfitted_detector):
    detector_name, _ = overfitted_detector
    captioner = Captioner.load(device="cpu", detector=detector_name)
    for image_name, (label, box) in GROUND_TRUTH.items():
        mention = captioner.caption(EXAMPLES / f"{image_name}.jpg").mentions[0]
        assert mention.label == label
        assert compute_box_iou(np.array(mention.boxes[:1]), np.array([box])) > 0.7


def test_detectron2_detector_matches_the_default_predictor(overfitted_detector):
    from detectron2.engine import DefaultPredictor

    detector_name, config = overfitted_detector
    expected = DefaultPredictor(config)(load_bgr_pixels("coffee"))["instances"]
    (actual,) = load_detector(detector_name, 512, "cpu")([load_image(EXAMPLES / "coffee.jpg")])
    assert actual.scores == pytest.approx(expected.scores.numpy(), abs=1e-3)
    assert actual.xyxy * [600, 400, 600, 400] == pytest.approx(expected.pred_boxes.tensor.numpy(), abs=0.5)


def test_detectron2_detector_takes_config_and_labels_from_the_zoo(tmp_path):
    from detectron2 import model_zoo
    from detectron2.modeling import build_model

    zoo_name = "COCO-Detection/faster_rcnn_R_50_FPN_3x"
    config = model_zoo.get_config(f"{zoo_name}.yaml")
    config.MODEL.DEVICE = "cpu"
    torch.save(build_model(config).state_dict(), tmp_path / "random.pth")
    detector = load_detector(f"detectron2:{zoo_name},weights={tmp_path / 'random.pth'}", 512, "cpu")
    assert detector.labels[:2] == ["person", "bicycle"]
    with pytest.raises(NbtError, match="a model-zoo name such as"):
        load_detector("detectron2:no/such", 512, "cpu")


@pytest.mark.parametrize(
    "zoo_name",
    [
        "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x",
        "COCO-Detection/rpn_R_50_FPN_1x",
        "COCO-Detection/fast_rcnn_R_50_FPN_1x",
    ],
)
def test_detectron2_detector_rejects_zoo_configs_that_detect_no_objects(zoo_name):
    with pytest.raises(NbtError, match="cannot use as an object detector"):
        load_detector(f"detectron2:{zoo_name}", 512, "cpu")
