"""The architecture registry, and the construction of networks."""

from collections.abc import Iterable

import torch
from torch import Tensor

from nbt.models.base import CaptionModel, ModelConfig
from nbt.models.lstm import PointerLstm, UpDown
from nbt.models.transformer import Transformer
from nbt.text.encoder import embed_labels
from nbt.text.vocabulary import Vocabulary

# The values of `ModelConfig.arch`. To add an architecture, subclass `CaptionModel` in a new module and list it here.
ARCHITECTURES: dict[str, type[CaptionModel]] = {
    "nbt": PointerLstm,
    "updown": UpDown,
    "transformer": Transformer,
}


def build_model(config: ModelConfig, vocabulary: Vocabulary, name_vectors: Tensor, channels: int) -> CaptionModel:
    """Build a randomly initialized network, for `name_vectors` [K, E] and an encoder with `channels` channels."""
    return ARCHITECTURES[config.arch](config, vocabulary, name_vectors, channels)


def extend_labels(network: CaptionModel, labels: Iterable[str]) -> CaptionModel:
    """Return a network that can also point at `labels`. It shares its weights with `network`, which is unchanged.

    A new label's only name is the label itself. The text encoder is loaded only if that name is new too.
    """
    vocabulary = network.vocabulary
    new_labels = sorted(set(labels) - vocabulary.categories.keys())
    if not new_labels:
        return network

    extended_vocabulary = vocabulary.add_names((label, label) for label in new_labels)
    name_vectors = network.name_vectors
    if new_names := extended_vocabulary.names[len(vocabulary.names) :]:
        new_vectors = embed_labels(new_names, network.config.text_encoder).to(name_vectors)
        name_vectors = torch.cat([name_vectors, new_vectors])
    extended = network.copy_with_vocabulary(extended_vocabulary, name_vectors)

    # A label that is a name of a trained category, as "puppy" is of "dog", is encoded as that category.
    for label in new_labels:
        parent = next((category for category, names in vocabulary.categories.items() if label in names), None)
        if parent is not None:
            parent_vector = network.label_vectors[vocabulary.label_ids[parent]]
            extended.label_vectors[extended_vocabulary.label_ids[label]] = parent_vector
    return extended
