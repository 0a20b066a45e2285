"""Helpers that the training tests share."""

import json

import torch
from factories import CONFIG, make_pet_annotation

from nbt.data.splits import Split
from nbt.decoding.generation import CaptionGenerator
from nbt.decoding.request import CaptionRequest
from nbt.models.file import load_model
from nbt.runtime.distributed import DistributedContext
from nbt.training.config import DataConfig, TrainConfig
from nbt.training.registry import create_task
from nbt.training.task import TaskInputs
from nbt.training.trainer import train_model

CPU = DistributedContext(torch.device("cpu"))
BASE_CONFIG = TrainConfig(
    max_steps=100, batch_size=32, learning_rate=0.02, validations=1, model=CONFIG, data=DataConfig(min_word_count=1)
)


def update_config(config, **changes):
    return config.model_copy(update=changes)


def update_model_config(config, **changes):
    return update_config(config, model=config.model.model_copy(update=changes))


def make_pet_annotations(split, count, start=0):
    return [make_pet_annotation(index, split) for index in range(start, start + count)]


def make_task(store, config, held_out=(), base=None):
    split = Split("standard", Split.from_annotations(store.records).ids, tuple(held_out))
    return create_task(TaskInputs([store], split, config, CPU, base))


def train_and_load(stores, directory, config, split=None, **options):
    return load_model(train_model(stores, directory, config, CPU, split, **options))


def caption_rows(model, store, count, **request_options):
    """Caption the first `count` rows of `store` with a TrainedModel."""
    requests = [CaptionRequest(store.read_features(row), **request_options) for row in range(count)]
    generator = CaptionGenerator(model.network, reranker=model.reranker, calibrator=model.calibrator)
    return list(generator.stream_captions(requests))


def find_trained_ids(model, store):
    return set(model.training_set.find_overlap(store.records))


def read_log(run_directory):
    return [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]
