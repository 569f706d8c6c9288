"""Read a YAML or JSON config."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from deploycc.errors import InputError, invalid_fields
from deploycc.files import MIB, StrPath, read_text
from deploycc.record import Record

R = TypeVar("R", bound=Record)

MAX_CONFIG_BYTES = MIB
_MAX_VALUES, _MAX_NESTING = 500_000, 50


class _Loader(yaml.SafeLoader):
    """Also reads `1e-5` as a number, as YAML 1.2 and JSON do, and the tuples that `yaml.dump` writes."""

    def construct_tuple(self, node: Any) -> list[Any]:
        return self.construct_sequence(node, deep=True)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_tuple)


def check_extent(root: object, name: StrPath) -> None:
    """Refuse values, or YAML nodes, that references make huge or endless when they are written out."""
    level, count = [root], 0
    for _ in range(_MAX_NESTING):
        values, level = level, []
        for value in values:
            if isinstance(value, yaml.Node):
                value = [*chain(*value.value)] if isinstance(value, yaml.MappingNode) else value.value
            if isinstance(value, dict | list):
                if (count := count + len(value)) > _MAX_VALUES:
                    raise InputError(f"The config {name} expands to more than {_MAX_VALUES:,} values. Shorten it.")
                level += value.values() if isinstance(value, dict) else value
    if level:
        raise InputError(f"The config {name} is nested too deeply, or contains itself. Write out its values.")


def _check_keys(node: yaml.Node) -> None:
    """PyYAML would let the last of two equal keys win."""
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ValueError(f"{key.value} is set a second time on line {key.start_mark.line + 1}")
                seen.add(key.value)
            _check_keys(value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item)


def _parse(text: str, path: StrPath) -> Any:
    # JSON may be laid out with tabs, which YAML forbids. A JSON string cannot hold one.
    loader = _Loader(text.replace("\t", " ") if text.lstrip().startswith("{") else text)
    if (node := loader.get_single_node()) is None:
        return None
    check_extent(node, path)  # Before merge keys are expanded.
    _check_keys(node)
    return loader.construct_document(node)


def read_settings(path: StrPath | None) -> dict[str, Any]:
    if path is None:
        return {}
    text = read_text(path, "config", MAX_CONFIG_BYTES)
    if not text.strip():  # As a failed copy leaves it. The defaults would apply unnoticed.
        raise InputError(f"The config {path} is empty. Give the one that you trained with, or leave out --config.")
    try:
        settings = _parse(text, path) or {}
    except RecursionError:
        raise InputError(f"The config {path} is nested too deeply. Write out its values.") from None
    # PyYAML lets the errors of `int`, `date` and the like through.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"The config {path} is not YAML or JSON: {cause}. Correct it.") from None
    if not isinstance(settings, dict):
        raise InputError(f"The config {path} must map names to values, such as `box_nms_thresh: 0.6`.")
    return settings


def validated(kind: type[R], settings: Mapping[str, Any]) -> R:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        keys = ", ".join(kind.model_fields)
        raise InputError(f"The config is not valid ({invalid_fields(error)}). Its keys are: {keys}.") from None
