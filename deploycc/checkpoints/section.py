"""Read a framework's config strictly, so that no setting that changes results is passed over."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from deploycc import progress
from deploycc.checkpoints.python_config import Unknown
from deploycc.errors import InputError

_REQUIRED: Any = object()


def known(value: Any, name: str) -> Any:
    if isinstance(value, Unknown):
        raise InputError(
            f"The config computes {name} with `{value.code}`, and configs are read, never run. Write out its value."
        )
    return [known(item, name) for item in value] if isinstance(value, list | tuple) else value


class Section:
    """A dictionary of a config. Every key must be read, required to have a value, or ignored by name."""

    def __init__(self, name: str, content: Any, assumed: dict[str, Any] | None = None) -> None:
        if not isinstance(known(content, name), dict):
            raise InputError(f"The config's {name} must be a dictionary, not {content!r}. Correct it.")
        self.name, self._content, self._seen = name, content, set[str]()
        self._assumed = {} if assumed is None else assumed  # Shared with the sections inside.

    def inert(self, key: str) -> bool:
        """Whether a key has no effect on inference wherever it stands."""
        return False

    def get(self, *spellings: str, default: Any = _REQUIRED) -> Any:
        self._seen.update(spellings)
        key = next((key for key in spellings if key in self._content), None)
        if key is None and default is _REQUIRED:
            raise InputError(f"The config has no {self.name}.{spellings[0]}, which changes the results. Add it.")
        return default if key is None else known(self._content[key], f"{self.name}.{key}")

    def setting(self, key: str, default: Any) -> Any:
        """`get`, for a value that `report` names if the framework's default has to stand in for it."""
        if key not in self._content:
            self._assumed[f"{self.name}.{key}"] = default
        return self.get(key, default=default)

    def report(self, framework: str) -> None:
        if self._assumed:
            settings = "".join(f"\n  {name}: {value}" for name, value in self._assumed.items())
            progress.note(f"The config leaves these out, so they have {framework}'s defaults:{settings}")

    def require(self, key: str, *supported: Any, default: Any = _REQUIRED) -> Any:
        """Unless `default` says otherwise, leaving the key out means the first supported value."""
        value = self.get(key, default=supported[0] if default is _REQUIRED else default)
        if value not in supported:
            choices = " or ".join(map(repr, supported))
            raise InputError(
                f"The config's {self.name}.{key} is {value!r}, which is not supported. It must be {choices}."
            )
        return value

    def agree(self, **from_weights: Any) -> None:
        for key, actual in from_weights.items():
            if (stated := self.get(key, default=actual)) != actual:
                raise InputError(
                    f"The config's {self.name}.{key} is {stated}, but the weights have {actual}. "
                    "Give the config that this checkpoint was trained with."
                )

    def ignore(self, *keys: str) -> None:
        self._seen.update(keys)

    @contextmanager
    def section(self, key: str, default: Any = _REQUIRED) -> Iterator[Self]:
        with type(self)(f"{self.name}.{key}", self.get(key, default=default), self._assumed) as inner:
            yield inner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        unread = [key for key in self._content if key not in self._seen and not self.inert(str(key))]
        if unread and error is None:
            raise InputError(
                f"The config sets {self.name}.{unread[0]}, which deploycc does not implement. "
                "If it does not affect inference, remove it."
            )
