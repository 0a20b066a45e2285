"""The base class of all configuration objects."""

from pydantic import BaseModel, ConfigDict


class BaseConfig(BaseModel):
    """A validated, immutable configuration that rejects unknown keys.

    Field names are the keys of configuration files, model headers and store attributes, so they are a file format.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)
