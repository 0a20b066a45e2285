"""Embeddings of labels, names and words from a frozen text encoder. E is the encoder's width."""

from collections.abc import Sequence
from functools import cache
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nbt.io.hub import WEIGHT_FILES, load_pretrained, resolve_model_directory

TEXT_ENCODER_FILES = (*WEIGHT_FILES, "tokenizer.json")

_BATCH_SIZE = 512
_MAX_CACHED_LABELS = 20_000

_label_cache: dict[tuple[str, str], Tensor] = {}  # by encoder and label


@torch.no_grad()
def embed_names(names: Sequence[str], encoder: str) -> Tensor:
    """Return unit vectors [len(names), E]: the mean-pooled output of the model `encoder` for each of `names`."""
    tokenizer, network = _load_text_encoder(encoder)
    pooled_batches = []
    for batch in batched(names, _BATCH_SIZE):
        encodings = tokenizer.encode_batch(list(batch))
        input_ids = torch.tensor([encoding.ids for encoding in encodings])
        attention_mask = torch.tensor([encoding.attention_mask for encoding in encodings])
        hidden_states = network(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        pooled_batches.append((hidden_states * attention_mask[..., None]).sum(1))
    return F.normalize(torch.cat(pooled_batches), dim=-1)


def embed_labels(labels: Sequence[str], encoder: str) -> Tensor:
    """Return `embed_names(labels, encoder)`, running the encoder only for labels that are not cached."""
    vectors = {}
    for label in labels:
        cached_vector = _label_cache.get((encoder, label))
        if cached_vector is not None:
            vectors[label] = cached_vector
    missing_labels = [label for label in labels if label not in vectors]
    if missing_labels:
        if len(_label_cache) > _MAX_CACHED_LABELS:
            _label_cache.clear()
        for label, vector in zip(missing_labels, embed_names(missing_labels, encoder), strict=True):
            vectors[label] = vector
            _label_cache[encoder, label] = vector
    return torch.stack([vectors[label] for label in labels])


@cache
def _load_text_encoder(encoder: str) -> tuple[Any, Any]:
    """Return the tokenizer and the network of `encoder`, which is a hub name or a directory."""
    from tokenizers import Tokenizer

    directory = resolve_model_directory(encoder, TEXT_ENCODER_FILES)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.enable_padding()
    return tokenizer, load_pretrained("AutoModel", directory, unused_layers=("pooler.",))
