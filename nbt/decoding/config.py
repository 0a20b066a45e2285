"""The decoding settings that all requests of a batch share."""

from pydantic import Field

from nbt.config import BaseConfig
from nbt.decoding.request import MAX_BEAM
from nbt.models.base import MAX_CAPTION_WORDS


class DecodeConfig(BaseConfig):
    """Settings of a `CaptionGenerator`.

    Attributes:
        beam: The beam width. The default is 5 with a reranker and 3 without one.
        max_words: The maximum number of tokens in a caption. The default is the model's `ModelConfig.max_words`.
        word_bonus: A length reward that is added to the log-probability of each token.
        ground_objects: Whether a model with a pointer may name an object category only through a slot.
    """

    beam: int | None = Field(default=None, ge=1, le=MAX_BEAM)
    max_words: int | None = Field(default=None, ge=1, le=MAX_CAPTION_WORDS)
    word_bonus: float = Field(default=0.6, ge=0, allow_inf_nan=False)
    ground_objects: bool = True
