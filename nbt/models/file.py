"""Reading and writing a trained model as one safetensors file. docs/formats.md specifies the format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save as serialize_tensors
from torch import Tensor

from nbt.io.files import write_atomically
from nbt.io.hub import make_shareable_name
from nbt.models.base import MAX_CAPTION_WORDS, CaptionModel, ModelConfig
from nbt.models.factory import build_model
from nbt.models.header import FORMAT_NAME, FORMAT_VERSION, open_model_file
from nbt.models.provenance import TrainingHistory, TrainingSet
from nbt.postprocessing.calibration import ConfidenceCalibrator
from nbt.postprocessing.consensus import ConsensusReranker
from nbt.text.vocabulary import Vocabulary
from nbt.vision.extractor import FeatureExtractorConfig

# Names of the tensors that are not network weights.
_CALIBRATOR_PREFIX = "calibration."
_RERANKER_TENSOR = "consensus"
_TRAINING_SET_PREFIX = "training_set."
_TRAINED_IDS_TENSOR = "trained_ids"  # formats 1 to 3

_FIRST_HASHED_FORMAT = 4


@dataclass(frozen=True)
class TrainedModel:
    """The content of a model file.

    Attributes:
        network: The captioning network, with its config and vocabulary.
        extractor_config: The detector and the encoder whose features the network was trained on.
        history: The settings, data statistics and validation scores of each training stage.
        training_set: The training images, for the train/test overlap check.
        reranker: Without one, the search's most probable caption is the result.
        calibrator: Without one, captions have no confidence.
    """

    network: CaptionModel
    extractor_config: FeatureExtractorConfig
    history: TrainingHistory
    training_set: TrainingSet
    reranker: ConsensusReranker | None = None
    calibrator: ConfidenceCalibrator | None = None

    def trained_ids(self) -> set[str]:
        """Return the training image ids that the model file lists without hashing.

        For formats 1 to 3 these are all ids. For format 4 they are the ids of public COCO images only; use
        `training_set.find_overlap` to test any other image.
        """
        return set(self.training_set.listed_ids)


def save_model(model: TrainedModel, path: Path) -> None:
    """Write `model` to `path` atomically, with float16 weights.

    The file holds no image file name, store name or local path, including those of the model it was fine-tuned from.
    """
    metadata = {
        "format": FORMAT_NAME,
        "format_version": str(FORMAT_VERSION),
        "header": json.dumps(_build_header(model), separators=(",", ":")),
    }
    content = serialize_tensors(_collect_tensors(model), metadata)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def load_model(source: str | Path = "default") -> TrainedModel:
    """Load the model file `source`, or the shipped model, onto the CPU with its network in evaluation mode."""
    with open_model_file(source, "pt") as file:
        tensors = {name: file.reader.get_tensor(name) for name in file.reader.keys()}  # noqa: SIM118 (not a dict)
        if file.format_version >= _FIRST_HASHED_FORMAT:
            training_set = TrainingSet.from_arrays(_pop_arrays(tensors, _TRAINING_SET_PREFIX))
        else:
            training_set = TrainingSet.from_packed_ids(tensors.pop(_TRAINED_IDS_TENSOR).numpy().tobytes())

        calibrator = None
        if calibrator_arrays := _pop_arrays(tensors, _CALIBRATOR_PREFIX):
            calibrator = ConfidenceCalibrator.from_arrays(calibrator_arrays)
        reranker = None
        if _RERANKER_TENSOR in tensors:
            reranker = ConsensusReranker.from_bytes(tensors.pop(_RERANKER_TENSOR).numpy().tobytes())

        history = TrainingHistory.model_validate(file.header["training"])
        network = _restore_network(file.header, history, tensors)
        return TrainedModel(network, file.parse_extractor_config(), history, training_set, reranker, calibrator)


def _build_header(model: TrainedModel) -> dict[str, Any]:
    network = model.network
    config = network.config.model_copy(update={"text_encoder": make_shareable_name(network.config.text_encoder)})
    return {
        "model": config.model_dump(mode="json"),
        "channels": network.channels,
        "vocabulary": network.vocabulary.model_dump(mode="json", by_alias=True),
        "front_end": model.extractor_config.remove_local_paths().model_dump(mode="json"),
        "training": model.history.model_dump(mode="json", by_alias=True),
    }


def _collect_tensors(model: TrainedModel) -> dict[str, Tensor]:
    tensors = {name: weight.to("cpu", torch.float16) for name, weight in model.network.state_dict().items()}
    tensors |= _convert_arrays(model.training_set.to_arrays(), _TRAINING_SET_PREFIX)
    if model.calibrator is not None:
        tensors |= _convert_arrays(model.calibrator.to_arrays(), _CALIBRATOR_PREFIX)
    if model.reranker is not None:
        tensors[_RERANKER_TENSOR] = torch.tensor(np.frombuffer(model.reranker.to_bytes(), np.uint8))
    return tensors


def _convert_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, Tensor]:
    """Return `arrays` as tensors whose names start with `prefix`."""
    return {prefix + name: torch.tensor(array) for name, array in arrays.items()}


def _pop_arrays(tensors: dict[str, Tensor], prefix: str) -> dict[str, np.ndarray]:
    """Remove the `tensors` whose names start with `prefix`, and return them as arrays named without it."""
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name).numpy() for name in names}


def _restore_network(
    header: Mapping[str, Any], history: TrainingHistory, weights: Mapping[str, Tensor]
) -> CaptionModel:
    config = ModelConfig.model_validate(header["model"])
    if "max_words" not in header["model"]:  # Formats 1 to 3 record the caption length only as a training setting.
        training_length = history.config.get("data", {}).get("max_words", 0)
        max_words = min(max(config.max_words, training_length), MAX_CAPTION_WORDS)
        config = config.model_copy(update={"max_words": max_words})
    vocabulary = Vocabulary.model_validate(header["vocabulary"])
    network = build_model(config, vocabulary, weights["name_vectors"].float(), header["channels"])
    network.load_state_dict(weights)
    return network.eval()
