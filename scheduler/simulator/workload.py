"""Reads a workload file of any kind, by its ending."""

import gzip
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from admitq.events.documents import DECODERS, read_document
from admitq.events.errors import InputError
from admitq.scheduler.simulator.readers.log import decode_log, scenario_from_log
from admitq.scheduler.simulator.readers.swf import read_swf
from admitq.scheduler.simulator.readers.table import parse_mapping, read_csv
from admitq.scheduler.simulator.scenario import Scenario, parse_scenario

SCENARIO_BYTES = 512 * 2**20
LINE_CHARS = 16 * 2**20  # a logged config of the most queues allowed fits
_TABLES = (".csv", ".tsv")
OTHER_THAN_LOGS = (*DECODERS, *_TABLES, ".swf")


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(path: Path, errors: str = "strict") -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            while line := file.readline(LINE_CHARS + 1):
                if len(line) > LINE_CHARS:
                    raise InputError(f"a line is longer than the limit of {LINE_CHARS:,} characters")
                yield line
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError("it is not a whole gzip file; fetch it again, or drop the .gz ending") from None
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text; save it as UTF-8") from None


def read_workload(path: Path, columns: Sequence[str] = ()) -> Scenario:
    """`columns` maps a CSV's own column names, each as FIELD=COLUMN or FIELD=COLUMN:UNIT."""
    kind = kind_of(path)
    if columns and kind not in _TABLES:
        raise InputError(f"--column is for CSV files, and {path} is not one")
    mapping = parse_mapping(columns)
    is_scenario = path.suffix.lower() in DECODERS
    document = read_document(path, SCENARIO_BYTES) if is_scenario else None
    try:
        if is_scenario:
            return parse_scenario(document)
        if kind in _TABLES:
            return read_csv(_lines(path), mapping)
        if kind == ".swf":
            return read_swf(_lines(path, "replace"))  # only its comments hold anything but numbers
        if kind == ".jsonl":
            return scenario_from_log(decode_log(_lines(path)))
        raise InputError("the name must end in .toml, .yaml, .json, or .csv, .swf or .jsonl (also with .gz)")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
