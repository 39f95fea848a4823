"""Parses YAML within fixed limits, and without PyYAML's silent readings of repeated keys, dates and octal numbers."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from syn2real.errors import InputError, format_error
from syn2real.files import read_text

MAX_YAML_SIZE = 500_000  # characters of a file, and of its values once aliases are expanded
MAX_YAML_DEPTH = 50
STR_TAG, INT_TAG, FLOAT_TAG, NULL_TAG, MERGE_TAG = (
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "null", "merge")
)


class _Loader(yaml.SafeLoader):
    """Reads numbers as decimal, so 010 is 10 and 1e-4 is a float. Dates, and times such as 1:30, are strings."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(("bool", "null", "merge"))]
        for character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(INT_TAG, re.compile(r"[-+]?[0-9][0-9_]*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    FLOAT_TAG,
    re.compile(r"[-+]?(([0-9][0-9_]*(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|\.inf)$", re.I),
    list("-+0123456789."),
)
_Loader.add_constructor(INT_TAG, lambda _, node: int(node.value))


def read_yaml_mapping(path: Path, text_keys: Sequence[str] = ()) -> dict[str, Any]:
    """Read a YAML file whose top level is a mapping.

    Args:
        path: The file. An empty file gives an empty mapping.
        text_keys: As in `parse_yaml`.
    """
    text = read_text(path, max_bytes=MAX_YAML_SIZE)
    try:
        document = parse_yaml(text, text_keys)
    except ValueError as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None
    if not isinstance(document, dict | None):
        raise InputError(f"{path}: expected lines of `setting: value`")
    return document or {}


def parse_yaml(text: str, text_keys: Sequence[str] = ()) -> Any:
    """Parse one YAML document, raising `ValueError` with a one-line cause. Every key is a string.

    Args:
        text: The document.
        text_keys: Glob patterns of dotted keys whose values are names, and so stay as written: 2024, 1.10 or no.
    """
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page; it would become part of a key
    try:
        _check_limits(text)
        loader = _Loader(text)
        root = loader.get_single_node()
        return root and loader.construct_document(_resolve_node(root, "", text_keys, set()))
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"line {error.problem_mark and error.problem_mark.line + 1}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:  # as in `!!bool maybe`
        raise ValueError(format_error(error)) from None


def _check_limits(text: str) -> None:
    """Measure the expanded document from its events, before anything recurses or copies."""
    size, starts = 0, list[tuple[str | None, int]]()  # the anchor and the `size` at the start of each open collection
    depths, extent_by_anchor = [0], dict[str | None, tuple[int, int]]()  # an extent is a size and a depth
    for event in yaml.parse(text, _Loader):
        location, depth = f"line {event.start_mark and event.start_mark.line + 1}", 0
        if isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, size))
            depths.append(0)
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start_size), depth = starts.pop(), depths.pop() + 1
            extent_by_anchor[anchor] = size - start_size, depth
        elif isinstance(event, yaml.ScalarEvent):
            extent_by_anchor[event.anchor] = len(event.value) + 1, 0
            size += len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in extent_by_anchor:
                raise ValueError(f"{location}: the alias *{event.anchor} is undefined, or refers to itself")
            alias_size, depth = extent_by_anchor[event.anchor]
            size += alias_size
        depths[-1] = max(depths[-1], depth)
        if len(starts) + depth > MAX_YAML_DEPTH:
            raise ValueError(f"{location}: nested deeper than the limit of {MAX_YAML_DEPTH} levels")
        if size > MAX_YAML_SIZE:
            raise ValueError(f"{location}: its aliases expand past the limit of {MAX_YAML_SIZE:,} characters")


def _resolve_node(node: yaml.Node, name: str, text_keys: Sequence[str], leaf_names: set[str]) -> yaml.Node:
    """Return a copy with text values tagged as strings. A key may not repeat, even as both `a.b` and `a: {b}`."""
    if isinstance(node, yaml.SequenceNode):
        children = [_resolve_node(child, name, text_keys, set()) for child in node.value]
        return yaml.SequenceNode(node.tag, children, node.start_mark)
    if isinstance(node, yaml.ScalarNode):
        is_text = node.tag != NULL_TAG and any(fnmatchcase(name, pattern) for pattern in text_keys)
        return yaml.ScalarNode(STR_TAG, node.value) if is_text else node
    pairs, keys = [], set()
    for key, value in node.value:
        location = f"line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"{location}: a key must be a name")
        if key.tag == MERGE_TAG:
            pairs.append((key, _resolve_node(value, name, text_keys, set())))
            continue
        child_name = f"{name}.{key.value}" if name else key.value
        if key.value in keys or child_name in leaf_names:
            raise ValueError(f"{location}: the key {child_name} is repeated")
        keys.add(key.value)
        if not isinstance(value, yaml.MappingNode):
            leaf_names.add(child_name)
        pairs.append((yaml.ScalarNode(STR_TAG, key.value), _resolve_node(value, child_name, text_keys, leaf_names)))
    return yaml.MappingNode(node.tag, pairs, node.start_mark)
