"""Reads TOML, YAML and JSON files. A key given twice is an error in all three."""

import gzip
import json
import tomllib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import Any, TypeVar

import yaml

from admitq.events import limits
from admitq.events.config_parser import parse_config
from admitq.events.errors import InputError
from admitq.events.names import quoted

_Read = TypeVar("_Read")


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    table = dict(pairs)
    if len(table) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {quoted(key)} is given twice; keep one")
    return table


class _Loader(yaml.SafeLoader):
    """Keeps names as typed. Plain YAML reads the queue `no` as false, and the id `010` as 8."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise ValueError(f"the key {quoted(key.value)} is given again on line {line}; keep one")
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return node


def _number(loader: _Loader, node: yaml.ScalarNode) -> object:
    """A number if it would be written back the same, else its text, which every setting can parse."""
    text = node.value.replace("_", "")
    for kind in (int, float):
        try:
            if str(number := kind(text)) == text:
                return number
        except ValueError:
            continue
    return node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def yaml_stream(text: str) -> list[object]:
    """Its documents, but for the empty ones."""
    try:
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        where = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.context or ''} {error.problem}{where}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
    except (KeyError, AttributeError):
        raise ValueError("a value does not match its !!tag; remove the tag") from None


def _is_foreign(document: object) -> bool:
    return isinstance(document, dict) and not document.keys().isdisjoint(("apiVersion", "partitions"))


def _yaml(text: str) -> object:
    documents = yaml_stream(text)
    if len(documents) > 1 and not any(map(_is_foreign, documents)):
        raise ValueError("it has several documents, with --- between them; make them one")
    return next(filter(_is_foreign, documents), documents[0] if documents else None)


# Each raises ValueError for text that it cannot read.
DECODERS: dict[str, Callable[[str], object]] = {
    ".toml": tomllib.loads,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
}


def read_document(path: Path, limit_bytes: int = limits.CONFIG_BYTES) -> object:
    """A TOML, YAML or JSON file, by its ending."""
    if (decode := DECODERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: the file name must end in .toml, .yaml or .json")
    return _read(path, decode, path.suffix[1:].upper(), limit_bytes)


def read_yaml_stream(path: Path) -> list[object]:
    if path.suffix.lower() == ".json":  # YAML forbids the tabs that JSON may be indented with
        return [read_document(path)]
    return _read(path, yaml_stream, "YAML", limits.CONFIG_BYTES)


def _read(path: Path, decode: Callable[[str], _Read], language: str, limit_bytes: int) -> _Read:
    try:
        if path.stat().st_size > limit_bytes:
            raise InputError(f"{path} is larger than the limit of {limit_bytes // 2**20} MiB")
        return decode(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid {language}: {' '.join(str(error).split())}") from None


def read_config_document(path: Path) -> object:
    document = read_document(path)
    if _is_foreign(document):
        raise InputError(f"{path} is another scheduler's config; convert it with `admitq import {path}`")
    # Most likely a failed export, and applying it would remove every limit.
    if not document:
        raise InputError(
            f"{path} is empty; for a config with nothing but defaults, give it an empty pool table"
        )
    return document


def checked_document(path: Path) -> object:
    """A config file's content, once it is known to be a valid config."""
    document = read_config_document(path)
    try:
        parse_config(document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return document


def read_lines(path: Path, it: str, most_chars: int, errors: str = "strict") -> Iterator[str]:
    """Of a text file, which may be compressed. `it` is what messages call the file."""
    try:
        with open(path, "rb") as raw:
            packed = path.suffix.lower() == ".gz" or raw.peek(2).startswith(b"\x1f\x8b")
            with TextIOWrapper(gzip.GzipFile(fileobj=raw) if packed else raw, "utf-8-sig", errors) as file:
                while line := file.readline(most_chars + 1):
                    if len(line) > most_chars:
                        raise InputError(
                            f"a line of {it} is longer than the limit of {most_chars:,} characters"
                        )
                    yield line
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{it} is not a whole gzip file; fetch it again, or drop the .gz ending") from None
    except OSError as error:
        raise InputError(f"cannot read {it}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{it} is not UTF-8 text; save it as UTF-8") from None
