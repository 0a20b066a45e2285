import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from factories import ARCHS, LEFT, RIGHT, build_torchrun_command, make_detections, make_pet_annotation, write_store
from training_helpers import (
    BASE_CONFIG,
    CPU,
    caption_rows,
    make_task,
    read_log,
    train_and_load,
    update_config,
    update_model_config,
)

from nbt import NbtError
from nbt.data.store import FeatureStore
from nbt.models.file import load_model
from nbt.text.lexicon import get_default_lexicon
from nbt.training.captioning.reward import CaptionReward, RewardTarget, SampledCaption
from nbt.training.config import RewardPenalties, SelfCriticalConfig, load_config
from nbt.training.trainer import train_model

SELF_CRITICAL_CONFIG = update_config(
    BASE_CONFIG,
    max_steps=30,
    batch_size=8,
    learning_rate=0.01,
    self_critical=SelfCriticalConfig(temperature=0.7, imagined=2),
)
REFERENCES = [["Two dogs on a red couch."], ["A cat with a ball."], ["A man in a hat."]]
TARGET = RewardTarget(REFERENCES[0], {"dog", "couch"}, {"dog"}, ["dog", "dog", "couch"], np.array([True, False]))
NO_PENALTIES = RewardPenalties(**dict.fromkeys(RewardPenalties.model_fields, 0))


def make_napping_annotation(index, split):
    """Return a record with two captions that have "purrs" or "barks", then three that have "naps"."""
    record = make_pet_annotation(index, split)
    label = record.captions[0].split()[1]
    captions = record.captions * 2 + (f"A {label} naps here.",) * 3
    return replace(record, captions=captions, ground_truth=make_detections((label, LEFT)))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with_image = [make_napping_annotation(index, "val" if index < 4 else "train") for index in range(104)]
    annotation_only = [make_napping_annotation(index, "train") for index in range(104, 144)]
    with FeatureStore(write_store(tmp_path_factory.mktemp("store") / "pets.h5", with_image, annotation_only)) as opened:
        yield opened


@pytest.fixture(scope="module")
def base_path(store, tmp_path_factory):
    return train_model([store], tmp_path_factory.mktemp("base"), BASE_CONFIG, CPU)


def generate_verbs(model, store):
    return [caption.text.split()[2] for caption in caption_rows(model, store, 2)]


def make_self_critical_task(store, base_path, held_out=(), **settings):
    config = update_config(SELF_CRITICAL_CONFIG, self_critical=SelfCriticalConfig(**settings))
    return make_task(store, config, held_out, load_model(base_path))


def compute_reward(text, penalties, regions=(), has_ended=True):
    reward = CaptionReward(REFERENCES, get_default_lexicon(), penalties)
    return reward.compute_rewards([[SampledCaption(text, regions, has_ended)]], [TARGET]).item()


@pytest.mark.parametrize("arch", ARCHS)
def test_self_critical_learns_rewarded_words(store, tmp_path, arch):
    base = train_and_load([store], tmp_path / "first", update_model_config(BASE_CONFIG, arch=arch))
    records = [replace(record, captions=record.captions[:1] * 5) for record in store.records]
    config = update_model_config(SELF_CRITICAL_CONFIG, arch=arch)
    with FeatureStore(write_store(tmp_path / "reward.h5", records)) as reward_store:
        tuned = train_and_load([reward_store], tmp_path / "second", config, base=base)
    assert generate_verbs(base, store) == ["naps", "naps"]
    assert generate_verbs(tuned, store) == ["purrs", "barks"]
    assert tuned.network.vocabulary.model_dump() == base.network.vocabulary.model_dump()
    assert tuned.history.loss < 0


def test_self_critical_two_processes_match_one(store, base_path, tmp_path):
    config_path = tmp_path / "run.yaml"
    config_path.write_text(
        "{max_steps: 4, batch_size: 7, batch_parts: 2, validations: 1, self_critical: {imagined: 3}}"
    )
    base = load_model(base_path)
    config = load_config(config_path, base=base.network.config, self_critical=True)
    train_model([store], tmp_path / "one", config, CPU, base=base)
    options = ["--from", base_path, "--self-critical", "--config", config_path, "--device", "cpu"]
    subprocess.run(build_torchrun_command("train", store.path, "--out", tmp_path / "two", *options), check=True)
    assert read_log(tmp_path / "two")[-1]["loss"] == pytest.approx(read_log(tmp_path / "one")[-1]["loss"], abs=1e-4)


def test_self_critical_is_independent_of_workers(store, base_path, tmp_path):
    def train_with_workers(worker_count):
        config = update_config(SELF_CRITICAL_CONFIG, max_steps=2)
        directory = tmp_path / str(worker_count)
        return train_and_load([store], directory, config, base=load_model(base_path), workers=worker_count)

    assert train_with_workers(1).history.loss == pytest.approx(train_with_workers(0).history.loss)


def test_self_critical_requires_base_model_and_enough_captions(store, base_path, tmp_path):
    with pytest.raises(NbtError, match="needs an initial model"):
        train_model([store], tmp_path, SELF_CRITICAL_CONFIG, CPU)
    with pytest.raises(NbtError, match="no training image has 6 or more captions"):
        make_self_critical_task(store, base_path, min_captions=6)


def test_self_critical_epoch_has_every_image_and_no_annotation_only_record(store, base_path):
    task = make_self_critical_task(store, base_path)
    sample_indices = task.sample_epoch(np.random.default_rng(0))
    assert sorted(task.examples[index].row.row for index in sample_indices) == list(range(4, 104))


def test_synthetic_references_match_image_and_depend_only_on_seed(store, base_path):
    def sample_references(count):
        task = make_self_critical_task(store, base_path, imagined=count)
        rng_state = torch.get_rng_state()
        task.prepare_training()
        assert torch.equal(torch.get_rng_state(), rng_state)
        return [task.build_reward_target(index).references for index in (0, 1)]

    torch.manual_seed(1)
    cat_references, dog_references = sample_references(20)
    assert len(cat_references) == 25
    assert cat_references[:5] == store.records[4].captions
    assert cat_references.count("a cat naps here") > 2
    assert dog_references.count("a dog naps here") > 2
    torch.manual_seed(2)
    assert sample_references(20)[0] == cat_references
    assert sample_references(0)[0] == cat_references[:5]


def test_self_critical_excludes_held_out_category(store, base_path, monkeypatch):
    detections = make_detections(("cat", LEFT), ("dog", RIGHT))
    monkeypatch.setattr(store, "read_detections", lambda row: detections)
    examples = make_self_critical_task(store, base_path, held_out=["dog"]).examples
    assert {example.regions.labels for example in examples} == {("cat",)}
    assert {example.row.record.captions[0] for example in examples} == {"A cat purrs here."}


def test_reward_counts_end_token_as_word():
    assert compute_reward("two dogs on a red couch", NO_PENALTIES) == pytest.approx(10)
    assert compute_reward("two dogs on a red couch", NO_PENALTIES, has_ended=False) < 9.5


@pytest.mark.parametrize(
    ("penalty_name", "text", "regions"),
    [
        ("invented_object", "two dogs and a kitten", ()),
        ("missed_object", "a red couch", ()),
        ("wrong_box", "two dogs on a sofa", (0, 1)),
        ("wrong_count", "three brown dogs", ()),
        ("broken_sentence", "two dogs on a", ()),
        ("broken_sentence", "a dog with a dog", ()),
    ],
)
def test_reward_subtracts_penalty_per_error(penalty_name, text, regions):
    penalties = update_config(NO_PENALTIES, **{penalty_name: 3})
    assert compute_reward(text, NO_PENALTIES, regions) - compute_reward(text, penalties, regions) == pytest.approx(3)
    correct_text = "two dogs on a sofa"
    assert compute_reward(correct_text, penalties, (0,)) == compute_reward(correct_text, NO_PENALTIES, (0,))


def test_reward_is_independent_of_batch():
    reward = CaptionReward(REFERENCES, get_default_lexicon(), RewardPenalties())
    targets = [TARGET._replace(references=references) for references in REFERENCES]
    samples = [SampledCaption(text, (), True) for text in ("two dogs on a couch", "a cat with a ball", "a man")]
    batch_rewards = reward.compute_rewards([samples] * 3, targets)
    for target, actual in zip(targets, batch_rewards, strict=True):
        assert actual == pytest.approx([reward.compute_rewards([[sample]], [target]).item() for sample in samples])
