"""The base class of the pydantic models that are stored in `bundle.json`."""

from pydantic import ConfigDict

from opentps_stfrue.runtime.serialization import FrozenModel


class AliasedModel(FrozenModel):
    """A model whose fields can have an alias: code uses the field's name, and files use the alias as its key.

    Unknown keys are ignored when a file is read, so a field that is renamed without an alias silently loses its value.
    """

    model_config = ConfigDict(validate_by_name=True, validate_by_alias=True, serialize_by_alias=True)
