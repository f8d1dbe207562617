"""The base class of the validated records that are stored as JSON or TOML, and the validation of options."""

import hashlib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from opentps_stfrue.errors import InputError


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects NaN and infinity, which JSON cannot represent."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Validate `fields` from a file. Raise a one-line `ValueError` that names the first invalid field."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            details = error.errors()[0]
            field_path = ".".join(map(str, details["loc"]))
            raise ValueError(f"{field_path}: {details['msg']}") from error

    def copy_with_changes(self, **changes: object) -> Self:
        """Return a validated copy with `changes`.

        Raises:
            InputError: A value is invalid for its field.
            TypeError: A keyword is not a field.
        """
        unknown_names = changes.keys() - type(self).model_fields.keys()
        if unknown_names:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown_names)}.")
        try:
            return self.model_validate(dict(self) | changes)
        except ValidationError as error:
            raise _create_option_error(error) from error


def parse_option[T](name: str, value: object, expected_type: type[T]) -> T:
    """Validate an option that is not a field of a `FrozenModel`, by the same rules: `"false"` becomes `False`."""
    try:
        return TypeAdapter(expected_type).validate_python(value)
    except ValidationError as error:
        raise _create_option_error(error, name) from error


def _create_option_error(error: ValidationError, *prefix: str) -> InputError:
    details = error.errors()[0]
    option = ".".join(map(str, (*prefix, *details["loc"])))
    return InputError(f"`{option}` is {details['input']!r}. {details['msg']}.", option)


def compute_short_hash(content: str | memoryview) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 digest of `content`."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:16]
