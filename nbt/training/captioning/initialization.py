"""The initial model of a run: a new one, or a trained one that is extended to a larger vocabulary."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nbt.errors import NbtError
from nbt.io.hub import make_shareable_name
from nbt.models.base import CaptionModel, ModelConfig
from nbt.models.factory import build_model
from nbt.text.encoder import embed_names
from nbt.text.vocabulary import Vocabulary

# No weight depends on these settings, so fine-tuning may change them.
_ADJUSTABLE_SETTINGS = {
    "dropout": True,
    "max_words": True,
    "regions": {"min_score", "min_share", "max_overlap", "max_regions"},
}


def initialize_model(
    config: ModelConfig, vocabulary: Vocabulary, channels: int, seed: int, base: CaptionModel | None
) -> CaptionModel:
    """Build a model with weights from `seed`, or from `base`, whose vocabulary must be a prefix of `vocabulary`."""
    name_vectors = []
    new_names = vocabulary.names
    if base:
        _check_same_architecture(config, base.config)
        name_vectors.append(base.name_vectors)
        new_names = vocabulary.names[len(base.name_vectors) :]
    if new_names:
        name_vectors.append(embed_names(new_names, config.text_encoder))
    torch.manual_seed(seed)
    model = build_model(config, vocabulary, torch.cat(name_vectors), channels)
    if base:
        _copy_weights(base, model)
    return model


@torch.no_grad()
def initialize_word_vectors(model: CaptionModel, word_counts: Tensor) -> None:
    """Set the word vectors to principal components of their text embeddings, and the biases from `word_counts` [V]."""
    embeddings = embed_names(model.vocabulary.words, model.config.text_encoder)
    components, singular_values, _ = torch.linalg.svd(embeddings - embeddings.mean(0), full_matrices=False)
    vectors = (components * singular_values.sqrt())[:, : model.config.embedding]
    model.word_vectors[:, : vectors.shape[1]] = F.normalize(vectors)
    log_counts = word_counts.log1p()
    model.word_bias.add_(log_counts - log_counts.mean())


def _check_same_architecture(config: ModelConfig, base_config: ModelConfig) -> None:
    base_settings = _get_fixed_settings(base_config)
    for key, value in _get_fixed_settings(config).items():
        if value != base_settings[key]:
            raise NbtError(f"model.{key} is {value}, but the initial model has {base_settings[key]}; omit that setting")


def _get_fixed_settings(config: ModelConfig) -> dict[str, object]:
    """Return the settings that the weights depend on, as a model file stores them."""
    settings = config.model_dump(exclude=_ADJUSTABLE_SETTINGS)  # type: ignore[arg-type]
    return settings | {"text_encoder": make_shareable_name(config.text_encoder)}


def _copy_weights(base: CaptionModel, model: CaptionModel) -> None:
    """Copy the weights of `base` into `model`. Each new word starts as the mean of the old words."""
    weights = base.state_dict()
    new_word_count = len(model.word_vectors) - len(base.word_vectors)
    for name in ("word_vectors", "word_bias"):
        old_rows = weights[name]
        new_rows = old_rows.mean(0, keepdim=True).expand(new_word_count, *old_rows.shape[1:])
        weights[name] = torch.cat([old_rows, new_rows])
    weights["name_vectors"] = model.name_vectors
    model.load_state_dict(weights)
