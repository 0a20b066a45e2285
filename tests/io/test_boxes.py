import json

import numpy as np
import pytest
from PIL import Image

from nbt import LabelledBox, NbtError
from nbt.io.boxes import BoxFile, convert_to_detections

WIDTH = 400
HEIGHT = 200
BOX = [40, 20, 200, 120]
CORNERS = dict(zip(["x1", "y1", "x2", "y2"], BOX, strict=True))
RECTANGLE = {"x": 10, "y": 10, "width": 40, "height": 50, "rotation": 0, "rectanglelabels": ["Cat"]}
ORIGINAL_SIZE = {"original_width": WIDTH, "original_height": HEIGHT}
UPLOAD = "/data/upload/7/1a2b3c4d-cat.jpg"


def build_coco(bbox, size=(WIDTH, HEIGHT), **fields):
    return {
        "images": [{"id": 7, "file_name": "cat.jpg", "width": size[0], "height": size[1]}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 7, "category_id": 1, "bbox": bbox, **fields}],
    }


def build_label_studio_tasks(**changes):
    result = {"type": "rectanglelabels", "from_name": "label", "value": RECTANGLE | changes, **ORIGINAL_SIZE}
    annotations = [{"result": [result]}, {"result": [result], "was_cancelled": True}]
    return [{"id": 1, "data": {"image": UPLOAD}, "annotations": annotations}]


def build_cvat_xml(attributes):
    image = f'<image name="cat.jpg" width="{WIDTH}" height="{HEIGHT}"><box label="cat" {attributes}/></image>'
    return f'<?xml version="1.0" encoding="utf-8"?><annotations>{image}</annotations>'


def write_box_file(directory, name, content):
    (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return directory / name


def read_detections(path, image_path):
    return convert_to_detections(BoxFile(path).get_boxes(str(image_path)), WIDTH, HEIGHT, image_path)


def assert_single_cat(detections, score=1):
    assert detections.labels == ("cat",)
    np.testing.assert_allclose(detections.xyxy * ([WIDTH, HEIGHT] * 2), [BOX], atol=1e-3)
    np.testing.assert_allclose(detections.scores, [score])


@pytest.fixture
def image_path(tmp_path):
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "cat.jpg")
    return tmp_path / "cat.jpg"


EXPORTS = {
    "yolov5.csv": ("xmin,ymin,xmax,ymax,confidence,class,name\n40,20,200,120,0.9,15,cat", 0.9),
    "yolov5-xywh.csv": (",xcenter,ycenter,width,height,confidence,class,name\n0,120,70,160,100,0.9,15,cat", 0.9),
    "ultralytics.json": ([{"name": "cat", "class": 15, "confidence": 0.9, "box": CORNERS}], 0.9),
    "ultralytics.csv": (f'name,class,confidence,box\ncat,15,0.9,"{json.dumps(CORNERS).replace('"', '""')}"', 0.9),
    "ultralytics-obb.json": (
        [{"name": "cat", "box": {"x1": 200, "y1": 50, "x2": 90, "y2": 20, "x3": 40, "y3": 90, "x4": 150, "y4": 120}}],
        1,
    ),
    "post-processed.json": ({"scores": [0.02], "labels": ["cat"], "boxes": [BOX]}, 0.02),
    "post-processed-by-image.json": ({"cat.jpg": {"scores": [0.02], "labels": ["cat"], "boxes": [BOX]}}, 0.02),
    "pipeline.json": ([{"score": 0.5, "label": "cat", "box": {"xmin": 40, "ymin": 20, "xmax": 200, "ymax": 120}}], 0.5),
    "tensorflow.csv": ("filename,width,height,class,xmin,ymin,xmax,ymax\ncat.jpg,400,200,cat,40,20,200,120", 1),
    "decimal-comma.csv": ("label;x1;y1;x2;y2\ncat;40,000;20,000;200,000;120,000", 1),
    "coco-scaled.json": (build_coco([20, 10, 80, 50], size=(200, 100), score=0.5), 0.5),
    "cvat-rotated.json": (build_coco([70, -10, 100, 160], attributes={"rotation": 90.0}), 1),
    "cvat.xml": (build_cvat_xml('xtl="40" ytl="20" xbr="200" ybr="120"'), 1),
    "cvat-rotated.xml": (build_cvat_xml('xtl="70" ytl="-10" xbr="170" ybr="150" rotation="270"'), 1),
    "label-studio.json": (build_label_studio_tasks(), 1),
    "label-studio-rotated.json": (build_label_studio_tasks(x=50, width=25, height=80, rotation=90), 1),
    "label-studio-min.json": ([{"image": UPLOAD, "id": 1, "tag": [RECTANGLE | ORIGINAL_SIZE]}], 1),
    "label-studio.csv": (f'id,image,label\n1,{UPLOAD},"{json.dumps([RECTANGLE]).replace('"', '""')}"', 1),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_box_file_reads_tool_exports(tmp_path, image_path, name):
    content, score = EXPORTS[name]
    assert_single_cat(read_detections(write_box_file(tmp_path, name, content), image_path), score)


@pytest.mark.parametrize("relative_path", ["labels/val", "labels/val/cat.txt"])
@pytest.mark.parametrize(
    ("names_file", "names"), [("labels/val/classes.txt", "dog\ncat\n"), ("data.yaml", "names:\n  0: dog\n  1: cat")]
)
def test_box_file_reads_yolo_labels(tmp_path, image_path, relative_path, names_file, names):
    (tmp_path / "labels/val").mkdir(parents=True)
    write_box_file(tmp_path, "labels/val/cat.txt", "1 0.3 0.35 0.4 0.5 0.75\n")
    write_box_file(tmp_path, "labels/val/dog.txt", "0 0.5 0.5 0.2 0.2\n")
    write_box_file(tmp_path, names_file, names)
    assert_single_cat(read_detections(tmp_path / relative_path, image_path), 0.75)


def test_box_file_names_torchvision_class_indices(tmp_path, image_path):
    path = write_box_file(tmp_path, "boxes.json", {"boxes": [BOX], "labels": [2], "scores": [0.5]})
    with pytest.raises(NbtError, match="class indices but no class names"):
        BoxFile(path)
    write_box_file(tmp_path, "classes.txt", "__background__\n\ncat\n")
    assert_single_cat(read_detections(path, image_path), 0.5)


def test_box_file_reads_fractions_just_over_one(tmp_path, image_path):
    path = write_box_file(tmp_path, "boxes.csv", "image,label,x1,y1,x2,y2\ncat.jpg,cat,0.05,0.1,0.9,1.0000005")
    np.testing.assert_allclose(read_detections(path, image_path).xyxy, [[0.05, 0.1, 0.9, 1]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "label;x1;y1;x2;y2\ncat;1.173;20;1.412;273", "line 2: 1.173 may have a thousands separator"),
        ("x.csv", "label;x;y;w;h\ncat;1,173;20.5;200;273", "line 2: 1,173 may have a thousands separator"),
        ("x.csv", "image,label,box\na.jpg,cat,0 0 50 50\nb.jpg,dog,0 0 1 1", "'cat' .* pixels but 'dog' .* fractions"),
        ("x.csv", "label,x1,y1,x2,y2\ncat,1,2,30,40\ndog,1,2,,40", "line 3: a coordinate of the box is missing"),
        ("x.csv", "label,x1,y1,x2,y2\ncat,1,2,30,40\ndog,,,,", "line 3: 'dog' has a label but no box"),
        ("x.csv", "label,x1,y1,x2,y2,X2\ncat,1,2,30,40,50", "'x2' and 'X2' could both"),
        ("x.csv", "image,label,box\na.jpg,cat,0 0 50 50\n,dog,0 0 9 9", "some rows name their image"),
        ("x.csv", "label,notes\ncat,blurry", "contains no box"),
        ("x.json", {"labels": ["cat", "dog"], "boxes": [BOX]}, "differ in length"),
        ("x.json", [{"labels": ["cat"], "boxes": [BOX]}] * 2, "several images but no file names"),
        ("x.json", build_coco([0, 0, 50, 50], size=(HEIGHT, WIDTH)), "annotates it as 200 x 400"),
        ("x.xml", "<annotation><filename>cat.jpg</filename></annotation>", "CVAT for images"),
    ],
)
def test_box_file_error_names_cause(tmp_path, image_path, name, content, message):
    with pytest.raises(NbtError, match=message):
        read_detections(write_box_file(tmp_path, name, content), image_path)


def test_check_images_rejects_no_match_and_ambiguity(tmp_path):
    path = write_box_file(tmp_path, "boxes.json", {"cat.jpg": [{"label": "cat", "box": BOX}]})
    BoxFile(path).check_images(["dog.jpg", "cat.jpg"])
    with pytest.raises(NbtError, match="lists none of the images"):
        BoxFile(path).check_images(["dog.jpg"])
    with pytest.raises(NbtError, match=r"same boxes fit a/cat\.jpg and b/cat\.jpg"):
        BoxFile(path).check_images(["a/cat.jpg", "b/cat.jpg"])


def test_convert_to_detections_rejects_mixed_units():
    with pytest.raises(NbtError, match="use one unit"):
        convert_to_detections([LabelledBox("cat", BOX), LabelledBox("dog", (0, 0, 1, 1))], WIDTH, HEIGHT, "cat.jpg")
