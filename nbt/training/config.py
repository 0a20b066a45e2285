"""The settings of a training run, and reading them from YAML. docs/training.md describes each key."""

import reprlib
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import ConfigDict, Field, ValidationError

from nbt.config import BaseConfig
from nbt.errors import NbtError
from nbt.io.files import read_text
from nbt.models.base import MAX_CAPTION_WORDS, ModelConfig
from nbt.postprocessing.consensus import HALLUCINATION_PENALTY

_MAX_FILE_BYTES = 100_000
_MAX_STEPS = 10**9

_FINE_TUNING_DEFAULTS = {
    "optimizer": "adamw",
    "learning_rate": 3e-4,
    "batch_size": 32,
    "min_steps": 60,
    "data": {"min_word_count": 2},
}
_SELF_CRITICAL_DEFAULTS = {
    "optimizer": "adamw",
    "learning_rate": 2e-4,
    "batch_size": 32,
    "batch_parts": 1,
    "weight_decay": 0,
    "self_critical": {},
}


class _FiniteConfig(BaseConfig):
    model_config = ConfigDict(allow_inf_nan=False)


class DataConfig(_FiniteConfig):
    """How annotations become training examples."""

    min_word_count: int = Field(default=5, ge=1)
    max_words: int | None = Field(
        default=None, ge=1, le=MAX_CAPTION_WORDS
    )  # Truncates captions. None follows the data.
    layout_captions: int = Field(default=2, ge=0, le=10**6)  # Captions per annotation-only record and epoch.
    true_boxes: bool = False  # Use ground-truth boxes as regions, instead of detections.
    category_names: str | None = None  # Path of a *_class_name.txt that replaces the built-in lexicon.


class RewardPenalties(_FiniteConfig):
    """What each error subtracts from a caption's reward, on the scale where a CIDEr of 100 is 1."""

    invented_object: float = Field(default=HALLUCINATION_PENALTY, ge=0)  # Per hallucinated object.
    missed_object: float = Field(default=0.2, ge=0)  # Per category that only the references mention.
    wrong_box: float = Field(default=0.1, ge=0)
    wrong_count: float = Field(default=0.2, ge=0)
    broken_sentence: float = Field(default=0.5, ge=0)  # For a dangling ending, a repetition or a missing end token.


class SelfCriticalConfig(_FiniteConfig):
    samples: int = Field(default=8, ge=2, le=1000)  # Per image and step.
    temperature: float = Field(default=0.45, ge=0.01)
    imagined: int = Field(default=24, ge=0, le=1000)  # Synthetic references per image, from the initial model.
    min_captions: int = Field(default=1, ge=1)  # Images with fewer captions are excluded.
    prices: RewardPenalties = RewardPenalties()


class TrainConfig(_FiniteConfig):
    task: str | None = None  # A key of nbt.training.registry.TASKS; see `task_name`.
    seed: int = Field(default=0, ge=0, lt=2**63)
    epochs: float = Field(default=5, gt=0, le=10**6)
    max_steps: int | None = Field(default=None, ge=1, le=_MAX_STEPS)  # If set, replaces `epochs` and `min_steps`.
    min_steps: int = Field(default=100, ge=1, le=_MAX_STEPS)
    batch_size: int = Field(default=128, ge=1, le=10**6)  # Samples per step, over all processes.
    batch_parts: int = Field(default=2, ge=1, le=10_000)  # Micro-batches per step, over all processes.
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float = Field(default=3e-3, gt=0, le=10)
    warmup: float = Field(default=0.03, ge=0, lt=1)  # As a fraction of all steps.
    weight_decay: float = Field(default=0.1, ge=0, le=100)
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    max_grad_norm: float = Field(default=1.0, gt=0)
    mixed_precision: bool = True  # Use bfloat16 if the hardware supports it.
    checkpoint_minutes: float = Field(default=2, ge=0)
    validations: int = Field(default=5, ge=1, le=10_000)
    max_val_photos: int = Field(default=2000, ge=2)
    self_critical: SelfCriticalConfig | None = None
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()

    @property
    def task_name(self) -> str:
        """`task` if it is set, otherwise the captioning task that `self_critical` selects."""
        return self.task or ("self_critical" if self.self_critical else "cross_entropy")


def load_config(
    path: Path | None,
    arch: str | None = None,
    max_steps: int | None = None,
    base: ModelConfig | None = None,
    self_critical: bool = False,
) -> TrainConfig:
    """Merge the defaults, the YAML file `path`, and the overrides `arch` and `max_steps`, in that order.

    Args:
        base: The config of the model to fine-tune. It selects the fine-tuning defaults, and is the default `model`.
        self_critical: Select self-critical training and its defaults, as a `self_critical` section in the file does.
    """
    file_settings = _read_yaml_mapping(path) if path else {}
    if file_settings.get("self_critical") is None:
        file_settings.pop("self_critical", None)

    defaults: dict[str, Any] = {}
    if self_critical or "self_critical" in file_settings or file_settings.get("task") == "self_critical":
        defaults |= _SELF_CRITICAL_DEFAULTS
    elif base:
        defaults |= _FINE_TUNING_DEFAULTS
    if base:
        defaults["model"] = base.model_dump()

    overrides: dict[str, Any] = {}
    if arch:
        overrides["model"] = {"arch": arch}
    if max_steps:
        overrides["max_steps"] = max_steps

    try:
        file_config = TrainConfig.model_validate(_merge_settings(defaults, file_settings))
        return TrainConfig.model_validate(_merge_settings(file_config.model_dump(), overrides))
    except ValidationError as error:
        details = _format_validation_error(error)
        raise NbtError(f"{path or 'settings'}: {details}; docs/training.md lists the settings") from error


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML keeps the last, and merge keys, which can expand exponentially."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key_node, _ in node.value:
            line_number = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode) or key_node.tag == "tag:yaml.org,2002:merge":
                raise yaml.YAMLError(f"line {line_number}: expected the name of a setting as the key")
            if key_node.value in keys:
                raise yaml.YAMLError(f"line {line_number}: duplicate key {key_node.value!r}")
            keys.add(key_node.value)
        return super().construct_mapping(node, deep)


def _read_yaml_mapping(path: Path) -> dict[Any, Any]:
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        raise NbtError(f"{path}: larger than {_MAX_FILE_BYTES:,} bytes; give a YAML file of training settings")
    text = read_text(path, "expected the path of a YAML file")
    try:
        document = yaml.load(text, _UniqueKeyLoader)
    except RecursionError as error:
        raise NbtError(f"{path}: not valid YAML (nested too deeply); fix the file") from error
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:  # A tag can raise any of these.
        raise NbtError(f"{path}: not valid YAML ({' '.join(str(error).split())}); fix the file") from error
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise NbtError(f"{path}: the top level is {reprlib.repr(document)}, expected lines such as 'epochs: 5'")
    return document


def _merge_settings(base: Any, override: Any) -> Any:
    """Return `override` applied to `base`, recursively where both are dictionaries."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merge_settings(base.get(key), value) for key, value in override.items()}


def _format_validation_error(error: ValidationError) -> str:
    descriptions = []
    for detail in error.errors():
        key = ".".join(map(str, detail["loc"]))
        descriptions.append(f"{key}: {detail['msg']} (got {reprlib.repr(detail['input'])})")
    return "; ".join(descriptions)
