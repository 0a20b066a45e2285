"""Builders of small synthetic inputs, models, stores and datasets, shared by the tests."""

import json
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import features as pillow_features

from nbt.data.annotations import ImageAnnotation
from nbt.data.regions import ModelInput, RegionConfig, collate_regions
from nbt.data.store import FeatureStore, create_store
from nbt.models.base import ModelConfig
from nbt.models.factory import ARCHITECTURES, build_model
from nbt.structures import Detections, ImageEmbedding, ImageFeatures
from nbt.text.lexicon import Lexicon
from nbt.text.vocabulary import Vocabulary
from nbt.vision.extractor import FeatureExtractorConfig
from nbt.vision.naming.classifier import EMBEDDING_SIZE

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
ARCHS = list(ARCHITECTURES)
NEEDS_HEIF = pytest.mark.skipif(not find_spec("pillow_heif"), reason="needs pillow-heif")
NEEDS_AVIF = pytest.mark.skipif(not pillow_features.check("avif"), reason="needs a Pillow with AVIF")

CHANNELS = 6
GRID_SHAPE = (4, 4, CHANNELS)
LEXICON = Lexicon({"dog": ["dog", "puppy"], "cat": ["cat"]})
CONFIG = ModelConfig(hidden=16, embedding=8, attention=8, heads=2, dropout=0, regions=RegionConfig(grid_side=2))

# Three disjoint boxes, as fractions of the image.
LEFT = (0.0, 0.4, 0.4, 1.0)
RIGHT = (0.6, 0.4, 1.0, 1.0)
TOP = (0.3, 0.0, 0.7, 0.3)

_COCO_CAT = SimpleNamespace(caption="A cat looks up.", width=451, height=300, category_id=17, bbox=[0, 0, 451, 300])
_COCO_CUP = SimpleNamespace(caption="A cup of coffee.", width=600, height=400, category_id=47, bbox=[170, 18, 240, 290])


def make_detections(*labeled_boxes, scores=None):
    """Build detections from (label, box) pairs. Without `scores`, every score is 1."""
    labels = tuple(label for label, _ in labeled_boxes)
    detections = Detections.from_ground_truth([box for _, box in labeled_boxes], labels)
    return replace(detections, scores=np.float32(scores)) if scores else detections


def make_embedding(seed=0):
    rng = np.random.default_rng(seed)
    return ImageEmbedding.from_float_arrays(rng.normal(size=GRID_SHAPE), rng.normal(size=CHANNELS))


def make_model(text="a dog sees one cat", seed=0, arch="nbt"):
    """Build a randomly initialized network whose vocabulary is the words of `text` and the names of `LEXICON`."""
    torch.manual_seed(seed)
    vocabulary = Vocabulary.build([LEXICON.parse_caption(text)], LEXICON, min_count=1)
    vocabulary = vocabulary.model_copy(update={"categories": LEXICON.categories})
    name_vectors = torch.nn.functional.normalize(torch.randn(len(vocabulary.names), 5))
    return build_model(CONFIG.model_copy(update={"arch": arch}), vocabulary, name_vectors, CHANNELS).eval()


def make_batch(network, *inputs):
    return collate_regions(inputs, network.vocabulary.label_ids, CONFIG.regions.grid_side, CHANNELS)


def make_model_inputs():
    """Build inputs with and without an embedding, and with three, one and no regions."""
    return [
        ModelInput(make_detections(("dog", LEFT), ("cat", RIGHT), ("dog", TOP)), make_embedding(1)),
        ModelInput(make_detections(("cat", TOP)), None),
        ModelInput(make_detections(), make_embedding(2)),
        ModelInput(make_detections(("dog", RIGHT)), make_embedding(3)),
    ]


def make_annotation(image_id, caption, *labels, ground_truth=None, split="train"):
    """Build an annotation whose ground truth is by default a `LEFT` box for each of `labels`."""
    boxes = ground_truth or make_detections(*((label, LEFT) for label in labels))
    return ImageAnnotation(image_id, split, f"{image_id}.jpg", 1, 1, (caption,), boxes)


def make_pet_annotation(index, split):
    """Build an annotation with a cat and a dog, whose caption mentions the one on the left."""
    left_label, right_label = ("dog", "cat") if index % 2 else ("cat", "dog")
    labeled_boxes = [(left_label, LEFT), (right_label, RIGHT)]
    if index % 4 >= 2:
        labeled_boxes.reverse()
    verb = {"dog": "barks", "cat": "purrs"}[left_label]
    image_id = f"{split}{index}"
    caption = f"A {left_label} {verb} here."
    return ImageAnnotation(image_id, split, f"{image_id}.jpg", 100, 50, (caption,), make_detections(*labeled_boxes))


def write_store(path, annotations, layout_only=(), config=None, detections=None, embedding_seeds=None):
    """Write a feature store to `path`, and return `path`.

    Args:
        annotations: The records that have an image.
        layout_only: The annotation-only records.
        config: The feature extractor config to record.
        detections: Each image's detections; by default its ground truth.
        embedding_seeds: The seed of each image's embedding; by default its row index.
    """
    extractor = SimpleNamespace(
        config=config or FeatureExtractorConfig(),
        labels=["cat", "dog", "beagle", "tiger"] if config and config.noun_detector else ["cat", "dog"],
        detector=SimpleNamespace(precision="synthetic"),
        encoder=SimpleNamespace(grid_shape=GRID_SHAPE, precision="synthetic"),
    )
    create_store(path, [*annotations, *layout_only], len(annotations), extractor, Path("/"))
    with FeatureStore(path, writable=True) as store:
        for row, annotation in enumerate(annotations):
            image_detections = detections[row] if detections else annotation.ground_truth
            embedding = make_embedding(embedding_seeds[row] if embedding_seeds else row)
            features = ImageFeatures(100, 50, image_detections, embedding, None, np.ones(EMBEDDING_SIZE))
            store.write_features(row, features)
    return path


def write_coco(root, copies=1):
    """Write a COCO dataset of the example images under `root`, and return the path of its Karpathy file.

    Ids 1 and 2 are training images, 3 and 4 are validation images, and 5 has no image file. `copies - 1` further
    training images follow.
    """
    # The example image, the split and the caption count of each id.
    rows = [("cat", "train", 1), ("coffee", "restval", 5), ("cat", "val", 5), ("coffee", "val", 5), (None, "train", 5)]
    rows += [("cat", "train", 1)] * (copies - 1)
    (root / "val2014").mkdir(parents=True, exist_ok=True)
    karpathy_images = []
    images = []
    captions = []
    instances = []
    for image_id, (example_name, split, caption_count) in enumerate(rows, 1):
        file_name = f"COCO_val2014_{image_id:012d}.jpg"
        if example_name:
            shutil.copy(EXAMPLES / f"{example_name}.jpg", root / "val2014" / file_name)
        content = _COCO_CUP if example_name == "coffee" else _COCO_CAT
        sentences = [{"raw": content.caption, "tokens": content.caption.lower().rstrip(".").split()}] * caption_count
        karpathy_images.append(
            {"filepath": "val2014", "filename": file_name, "cocoid": image_id, "split": split, "sentences": sentences}
        )
        images.append({"id": image_id, "file_name": file_name, "width": content.width, "height": content.height})
        captions += [{"image_id": image_id, "caption": content.caption}] * caption_count
        instances.append({"image_id": image_id, "category_id": content.category_id, "bbox": content.bbox, "iscrowd": 0})

    categories = [{"id": _COCO_CAT.category_id, "name": "cat"}, {"id": _COCO_CUP.category_id, "name": "cup"}]
    documents = {
        "dataset_coco.json": {"images": karpathy_images},
        "annotations/captions_val2014.json": {"images": images, "annotations": captions},
        "annotations/instances_val2014.json": {"images": images, "annotations": instances, "categories": categories},
    }
    (root / "annotations").mkdir()
    for relative_path, document in documents.items():
        (root / relative_path).write_text(json.dumps(document))
    return root / "dataset_coco.json"


def write_flickr30k(root):
    """Write Flickr30k Entities for six copies of the cat image, two per split, and return its Karpathy file's path."""
    for directory_name in ("Sentences", "Annotations", "flickr30k-images"):
        (root / directory_name).mkdir(parents=True)
    sentence = "[/EN#1/animals A tabby] with [/EN#2/bodyparts green eyes] looks at [/EN#0/notvisual us] ."
    entity_boxes = [(1, (1, 1, 451, 300)), (2, (131, 81, 210, 150)), (2, (281, 101, 350, 170))]
    xml = "<size><width>451</width><height>300</height></size>"
    for entity_id, box in entity_boxes:
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
        xml += f"<object><name>{entity_id}</name><bndbox>{corners}</bndbox></object>"
    xml += "<object><name>3</name><nobndbox>1</nobndbox></object>"

    images = []
    for image_id, split in enumerate(["train", "val", "test"] * 2):
        shutil.copy(EXAMPLES / "cat.jpg", root / f"flickr30k-images/{image_id}.jpg")
        (root / f"Sentences/{image_id}.txt").write_text(f"{sentence}\n")
        (root / f"Annotations/{image_id}.xml").write_text(f"<annotation>{xml}</annotation>")
        sentences = [{"raw": "A tabby with green eyes looks at us."}] * 2
        images.append({"filename": f"{image_id}.jpg", "split": split, "sentences": sentences})
    (root / "dataset_flickr30k.json").write_text(json.dumps({"images": images}))
    return root / "dataset_flickr30k.json"


def build_torchrun_command(*arguments):
    """Return the command line that runs nbt with `arguments` in two processes under torchrun."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [*torchrun, "--nproc-per-node", "2", "-m", "nbt_apps", *map(str, arguments)]
