import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from factories import ARCHS, LEFT, ROOT, make_detections, make_pet_annotation, write_store
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import (
    BASE_CONFIG,
    CPU,
    caption_rows,
    find_trained_ids,
    make_pet_annotations,
    make_task,
    read_log,
    train_and_load,
    update_config,
    update_model_config,
)

from nbt import NbtError
from nbt.data.splits import Split
from nbt.data.store import FeatureStore
from nbt.models.file import load_model
from nbt.runtime.distributed import DistributedContext
from nbt.training.captioning import validation
from nbt.training.captioning.cross_entropy import MAX_AUTOMATIC_WORDS
from nbt.training.captioning.validation import CaptionValidationResult, CaptionValidator
from nbt.training.config import DataConfig, load_config
from nbt.training.data_loader import BatchLoader
from nbt.training.registry import TASKS
from nbt.training.task import TrainingTask, ValidationResult
from nbt.training.trainer import Trainer, train_model
from nbt.vision.extractor import FeatureExtractorConfig

FULL_CONFIG = update_config(BASE_CONFIG, max_steps=200, batch_size=16, validations=4)
SHORT_CONFIG = update_config(FULL_CONFIG, max_steps=4)
OTHER_ENCODER = FeatureExtractorConfig(encoder="some/other")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Rows 0 to 7 are val images, and rows 8 to 71 training images."""
    test_record = replace(make_pet_annotation(0, "test"), captions=("A xylophone.",))
    with_image = [*make_pet_annotations("val", 8), *make_pet_annotations("train", 64), test_record]
    annotation_only = make_pet_annotations("train", 8, start=64) + make_pet_annotations("val", 5, start=8)
    with FeatureStore(write_store(tmp_path_factory.mktemp("store") / "pets.h5", with_image, annotation_only)) as opened:
        yield opened


@pytest.fixture(scope="module")
def run_directory(store, tmp_path_factory):
    return train_model([store], tmp_path_factory.mktemp("run"), FULL_CONFIG, CPU).parent


@pytest.fixture
def model(run_directory):
    return load_model(run_directory / "model.safetensors")


def write_caption_store(path, caption):
    records = make_pet_annotations("val", 2) + make_pet_annotations("train", 8)
    return write_store(path, [replace(record, captions=(caption,)) for record in records])


def make_long_caption(word_count):
    words = [f"w{index}" for index in range(word_count - 2)]
    return " ".join(["A", *words, "cat"]) + "."


def test_train_model_learns_to_point(store, model):
    captions = caption_rows(model, store, 8)
    assert [caption.text for caption in captions] == [record.captions[0] for record in store.records[:8]]
    assert {caption.mentions[0].boxes for caption in captions} == {((0, 20, 40, 50),)}


def test_train_model_records_data_and_config(store, run_directory, model):
    inputs, *validations = read_log(run_directory)
    assert inputs["data"]["photos"] == {"records": 64, "captions": 64, "object_words": 64, "grounded": 64}
    assert inputs["data"]["layouts"]["records"] == 8
    assert [entry["step"] for entry in validations] == [50, 100, 150, 200]
    assert load_config(run_directory / "config.yaml") == FULL_CONFIG
    assert find_trained_ids(model, store) == {f"train{index}" for index in range(72)}
    assert "xylophone" not in model.network.vocabulary.words


def test_train_model_stores_no_name_or_path(store, tmp_path):
    names_path = tmp_path / "private_names.txt"
    names_path.write_text("cat\ndog\n")
    config = update_config(SHORT_CONFIG, data=DataConfig(min_word_count=1, category_names=str(names_path)))
    content = train_model([store], tmp_path / "run", config, CPU).read_bytes()
    for private_text in (store.path.name, str(tmp_path), "private_names", "train17"):
        assert private_text.encode() not in content


def test_train_model_never_validates_annotation_only_records(store, run_directory, tmp_path):
    assert sum(record.split == "val" for record in store.records) == 13
    assert {entry["val"]["photos"] for entry in read_log(run_directory)[1:]} == {8}
    path = write_store(tmp_path / "store.h5", make_pet_annotations("train", 4), make_pet_annotations("val", 9))
    with FeatureStore(path) as other_store, pytest.raises(NbtError, match="has 0 val images"):
        train_model([other_store], tmp_path / "run", SHORT_CONFIG, CPU)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("image_count", "expected_step"), [(20, 2), (19, 4)])
def test_train_model_saves_best_step_given_enough_images(store, tmp_path, monkeypatch, image_count, expected_step):
    results = (CaptionValidationResult({"CIDEr": cider}, image_count, []) for cider in (10.0, 30.0, 20.0, 5.0))
    monkeypatch.setattr(CaptionValidator, "validate_model", lambda *_: next(results))
    assert train_and_load([store], tmp_path, SHORT_CONFIG).history.step == expected_step


def test_train_model_depends_on_seed(store, tmp_path):
    def train_word_vectors(name, seed):
        return train_and_load([store], tmp_path / name, update_config(SHORT_CONFIG, seed=seed)).network.word_vectors

    word_vectors = train_word_vectors("first", seed=1)
    assert torch.equal(word_vectors, train_word_vectors("repeated", seed=1))
    assert not torch.equal(word_vectors, train_word_vectors("other", seed=2))


def test_train_model_validates_val_ids_instead_of_training(store, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nbt"), "handlers", [caplog.handler])
    val_ids = frozenset({"train0", "train1"})
    with caplog.at_level(logging.INFO, "nbt"):
        model = train_and_load(
            [store], tmp_path, SHORT_CONFIG, Split.from_annotations(store.records).move_to_val(val_ids)
        )
    assert model.history.validation_scores["photos"] == 10
    assert not val_ids & find_trained_ids(model, store)
    assert "62 of 62 object words found a region" in caplog.text


@pytest.mark.parametrize("arch", ARCHS[1:])
def test_train_model_baseline_names_detected_object(tmp_path, arch):
    records = [
        replace(record, ground_truth=make_detections((record.captions[0].split()[1], LEFT)))
        for record in make_pet_annotations("val", 8) + make_pet_annotations("train", 128)
    ]
    config = update_model_config(update_config(FULL_CONFIG, max_steps=100), arch=arch)
    with FeatureStore(write_store(tmp_path / "store.h5", records)) as store:
        captions = caption_rows(train_and_load([store], tmp_path, config), store, 8)
    expected = [(record.captions[0], ()) for record in records[:8]]
    assert [(caption.text, caption.mentions) for caption in captions] == expected


def test_train_model_rejects_unsuitable_stores(store, tmp_path):
    path = write_store(tmp_path / "other.h5", make_pet_annotations("train", 2), config=OTHER_ENCODER)
    with FeatureStore(path) as other_store, pytest.raises(NbtError, match=r"some/other.*dinov2-small"):
        train_model([store, other_store], tmp_path / "run", SHORT_CONFIG, CPU)
    records = make_pet_annotations("train", 2) + make_pet_annotations("val", 2)
    path = write_store(tmp_path / "no_boxes.h5", [replace(r, ground_truth=make_detections()) for r in records])
    with FeatureStore(path) as other_store, pytest.raises(NbtError, match="with ground-truth boxes"):
        train_model([other_store], tmp_path / "run", SHORT_CONFIG, CPU)


def test_train_model_excludes_images_that_another_store_validates(store, tmp_path):
    duplicate = replace(store.records[0], split="train", captions=("a cat purrs here .",))
    same_id_only = replace(store.records[1], split="train", captions=("A dog naps.",))
    with FeatureStore(write_store(tmp_path / "other.h5", [duplicate, same_id_only])) as other_store:
        model = train_and_load([store, other_store], tmp_path / "run", SHORT_CONFIG)
    assert model.history.dataset_statistics["photos"]["records"] == 65
    assert model.history.validation_scores["photos"] == 8
    assert "naps" in model.network.vocabulary.words


def test_train_model_samples_missing_val_split(tmp_path):
    with FeatureStore(write_store(tmp_path / "store.h5", make_pet_annotations("train", 30))) as store:
        model = train_and_load([store], tmp_path / "run", SHORT_CONFIG)
        assert len(find_trained_ids(model, store)) == 27
    assert model.history.validation_scores["photos"] == 3


def test_train_model_uses_only_rows_that_all_processes_see(store, tmp_path, monkeypatch):
    def gather_with_earlier_view(_, done):
        return [done, done & (np.arange(len(done)) < 40)]

    monkeypatch.setattr(DistributedContext, "all_gather_object", gather_with_earlier_view)
    with FeatureStore(store.path) as filling_store:
        statistics = train_and_load([filling_store], tmp_path, SHORT_CONFIG).history.dataset_statistics
    assert statistics["photos"]["records"] == 32
    assert statistics["layouts"]["records"] == 40


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_train_model_learns_on_gpu(store, tmp_path):
    model = load_model(train_model([store], tmp_path, FULL_CONFIG, DistributedContext(torch.device("cuda"))))
    assert caption_rows(model, store, 1)[0].text == store.records[0].captions[0]


def test_max_words_follows_data_into_the_search(tmp_path):
    caption = make_long_caption(28)
    with FeatureStore(write_caption_store(tmp_path / "store.h5", caption)) as store:
        model = train_and_load([store], tmp_path / "run", update_config(BASE_CONFIG, batch_size=8, batch_parts=1))
        assert caption_rows(model, store, 1)[0].text == caption
    assert model.network.config.max_words == 28


@pytest.mark.parametrize(
    ("word_count", "max_words", "expected_limit", "expected_length"),
    [(5, None, 20, 5), (150, None, MAX_AUTOMATIC_WORDS, 100), (150, 120, 120, 120), (28, 10, 10, 10), (5, 40, 40, 5)],
)
def test_max_words_limits_targets_and_model(tmp_path, word_count, max_words, expected_limit, expected_length):
    config = update_model_config(SHORT_CONFIG, arch="updown")
    config = update_config(config, data=DataConfig(min_word_count=1, max_words=max_words))
    with FeatureStore(write_caption_store(tmp_path / "store.h5", make_long_caption(word_count))) as store:
        task = make_task(store, config)
    assert task.build_model().config.max_words == expected_limit
    assert set(task.sample_weights) == {expected_length + 1}


@pytest.mark.parametrize("max_words", [None, 10])
def test_max_words_of_base_model_is_never_shortened(store, model, max_words):
    model.network.config = model.network.config.model_copy(update={"max_words": 35})
    config = update_config(SHORT_CONFIG, data=DataConfig(min_word_count=1, max_words=max_words))
    assert make_task(store, config, base=model).build_model().config.max_words == 35


def test_fine_tuning_extends_vocabulary(store, model, tmp_path):
    originals = make_pet_annotations("val", 4, start=100) + make_pet_annotations("train", 40, start=104)
    wombat = {"captions": ("A wombat digs here.",), "ground_truth": make_detections(("wombat", LEFT))}
    records = [replace(record, **wombat) if "dog" in record.captions[0] else record for record in originals]
    path = write_store(tmp_path / "wombats.h5", records, detections=[record.ground_truth for record in originals])
    config = update_config(FULL_CONFIG, max_steps=60, validations=1)
    with FeatureStore(path) as new_store:
        tuned = train_and_load([new_store], tmp_path / "run", config, base=model)
        captions = caption_rows(tuned, new_store, 2)
        assert len(find_trained_ids(tuned, new_store)) == 40
    assert [caption.text for caption in captions] == ["A cat purrs here.", "A wombat digs here."]
    assert [(mention.text, mention.label) for mention in captions[1].mentions] == [("wombat", "dog")]
    assert tuned.network.vocabulary.words == [*model.network.vocabulary.words, "digs", "wombat"]
    assert tuned.network.vocabulary.names == [*model.network.vocabulary.names, "wombat"]
    assert find_trained_ids(tuned, store) == find_trained_ids(model, store)


def test_fine_tuning_rejects_other_sizes(store, model, tmp_path):
    with pytest.raises(NbtError, match=r"model\.hidden is 32"):
        train_model([store], tmp_path, update_model_config(SHORT_CONFIG, hidden=32), CPU, base=model)


def test_fine_tuning_rejects_other_encoder(model, tmp_path):
    path = write_store(tmp_path / "other.h5", make_pet_annotations("train", 9), config=OTHER_ENCODER)
    with FeatureStore(path) as store, pytest.raises(NbtError, match=r"some/other.*dinov2-small"):
        train_model([store], tmp_path / "run", SHORT_CONFIG, CPU, base=model)


def test_fine_tuning_accepts_copy_of_encoder(model, tmp_path):
    digest = FeatureExtractorConfig().find_encoder_digest()
    copy_config = FeatureExtractorConfig(encoder=str(tmp_path / "copy"), encoder_digest=digest)
    path = write_store(tmp_path / "copy.h5", make_pet_annotations("train", 9), config=copy_config)
    with FeatureStore(path) as store:
        model_path = train_model([store], tmp_path / "run", SHORT_CONFIG, CPU, base=model)
    assert load_model(model_path).extractor_config.has_same_encoder(model.extractor_config)
    assert str(tmp_path).encode() not in model_path.read_bytes()


def test_batch_loader_shuffles_all_captions_each_epoch(store):
    config = update_config(FULL_CONFIG, batch_size=18, data=DataConfig(min_word_count=1, layout_captions=0))
    loader = BatchLoader(make_task(store, config), config, CPU)
    batches = loader.iterate_batches()

    def read_epoch():
        values = []
        for _ in range(loader.batches_per_epoch):
            for micro_batch in next(batches):
                values += micro_batch.data.regions.global_embedding[:, 0].tolist()
        return values

    first_epoch = read_epoch()
    second_epoch = read_epoch()
    assert first_epoch != second_epoch
    expected = sorted(store.read_global_embedding(row)[0] for row in range(8, 72))
    assert sorted(first_epoch) == sorted(second_epoch) == expected


def test_cross_entropy_initializes_words_from_meaning_and_frequency(store):
    network = make_task(store, FULL_CONFIG).build_model()
    other_network = make_task(store, update_config(FULL_CONFIG, seed=1)).build_model()
    rank = len(network.word_vectors) - 1
    assert torch.equal(network.word_vectors[:, :rank], other_network.word_vectors[:, :rank])
    word_ids = network.vocabulary.word_ids
    assert network.word_bias[word_ids["here"]] > network.word_bias[word_ids["barks"]]


def test_cross_entropy_excludes_held_out_category(store):
    task = make_task(store, FULL_CONFIG, held_out=["dog"])
    regions = task.collate_batch(np.arange(task.samples_per_epoch)).regions
    assert len(task.examples) == 36
    assert not {"dog", "barks"} & set(task.vocabulary.words)
    assert set(regions.label_ids[regions.valid_mask].tolist()) == {task.vocabulary.label_ids["cat"]}
    assert task.vocabulary.categories["dog"] == ["dog"]


def test_cross_entropy_uses_confident_detections_without_annotated_boxes(store, monkeypatch):
    records = [replace(record, ground_truth=make_detections(), has_box_annotations=False) for record in store.records]
    monkeypatch.setattr(store, "records", records)
    assert make_task(store, FULL_CONFIG).dataset_statistics["photos"]["grounded"] == 64


@pytest.mark.parametrize("path", sorted(ROOT.glob("eval/configs/*.yaml")), ids=lambda path: path.stem)
def test_trainer_takes_step_with_shipped_config(store, path):
    config = update_config(load_config(path), batch_size=2, self_critical=None)
    task = make_task(store, config)
    micro_batches = next(BatchLoader(task, config, CPU).iterate_batches())
    assert 0 < Trainer(task.build_model(), task, config, 1, CPU).train_step(1, micro_batches) < 20


def test_validation_uses_lexicon_of_run(store, model, tmp_path, monkeypatch):
    records = [replace(record, captions=("A cat.",)) for record in store.records]
    monkeypatch.setattr(store, "records", records)

    def compute_chair(category_names):
        (tmp_path / "names.txt").write_text(category_names)
        config = update_config(FULL_CONFIG, data=DataConfig(category_names=str(tmp_path / "names.txt")))
        return make_task(store, config).validate_model(model.network).scores["CHAIRi"]

    assert compute_chair("cat\ndog\n") == 0
    assert compute_chair("cat\ndog\nzebra, here\n") == 50  # Every caption ends with "here".


def test_validation_returns_calibrator_and_leaves_model_unchanged(store, model, monkeypatch):
    monkeypatch.setattr(validation, "_MIN_CALIBRATION_IMAGES", 8)
    monkeypatch.setattr(validation, "_MIN_CALIBRATION_REFERENCES", 1)
    attributes = set(vars(model.network))
    weights = {name: tensor.clone() for name, tensor in model.network.state_dict().items()}
    assert make_task(store, FULL_CONFIG).validate_model(model.network).calibrator is not None
    assert set(vars(model.network)) == attributes
    torch.testing.assert_close(model.network.state_dict(), weights, atol=0, rtol=0)


def test_monitor_writes_curves_and_sample_captions(run_directory):
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 201))
    assert [event.step for event in events.Scalars("val/CIDEr")] == [50, 100, 150, 200]
    assert b"A <dog> barks here." in events.Tensors("val/captions/text_summary")[-1].tensor_proto.string_val[0]


class RegressionBatch(NamedTuple):
    inputs: torch.Tensor

    def to(self, device):
        return RegressionBatch(self.inputs.to(device))


class RegressionTask(TrainingTask):
    """A task that has nothing to do with captions: learn y = 2x."""

    selection_metric = "negative_error"

    def __init__(self, inputs):
        self.samples_per_epoch = 32
        self.sample_weights = np.ones(32)
        self.dataset_statistics = {"points": {"records": 32}}

    def build_model(self):
        torch.manual_seed(0)
        return torch.nn.Linear(1, 1, bias=False)

    def collate_batch(self, sample_indices):
        return RegressionBatch(torch.from_numpy(sample_indices).float()[:, None] / 32)

    def compute_loss(self, model, batch):
        return (model(batch.inputs) - 2 * batch.inputs).square().mean()

    def validate_model(self, model):
        return ValidationResult({"negative_error": -abs(model.weight.item() - 2)}, 1, [])

    def save_model(self, model, validation, step, loss, path):
        save_file(model.state_dict(), path)


def test_registry_adds_task_with_one_entry(store, tmp_path, monkeypatch):
    config = update_config(BASE_CONFIG, task="regression", optimizer="adamw", learning_rate=0.1, weight_decay=0)
    with pytest.raises(NbtError, match="task is 'regression', expected one of cross_entropy, self_critical"):
        train_model([store], tmp_path, config, CPU)
    monkeypatch.setitem(TASKS, "regression", RegressionTask)
    assert load_file(train_model([store], tmp_path, config, CPU))["weight"].item() == pytest.approx(2, abs=0.05)
