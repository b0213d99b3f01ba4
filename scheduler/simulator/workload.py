"""Reads a workload file of any kind, by its header or else its ending."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

from admitq.events.documents import DECODERS, read_document, read_lines
from admitq.events.errors import InputError
from admitq.scheduler.simulator.readers import pods, sacct
from admitq.scheduler.simulator.readers.exports import TITLE_LINES, find_header
from admitq.scheduler.simulator.readers.log import decode_log, scenario_from_log
from admitq.scheduler.simulator.readers.swf import read_swf
from admitq.scheduler.simulator.readers.table import parse_mapping, read_csv
from admitq.scheduler.simulator.scenario import Scenario, parse_scenario

SCENARIO_BYTES = 512 * 2**20
LINE_CHARS = 16 * 2**20  # a logged config of the most queues allowed fits
_TABLES = (".csv", ".tsv")
OTHER_THAN_LOGS = (*DECODERS, *_TABLES, ".swf")
_ENDINGS = (*OTHER_THAN_LOGS, ".jsonl")


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_export(path: Path) -> Scenario | None:
    """A file that its header makes known. It is opened once, since it may be a pipe."""
    lines = read_lines(path, "it", LINE_CHARS, "surrogateescape")  # a job's name may be in any encoding
    try:
        head = list(islice(lines, TITLE_LINES))
    except InputError:
        if kind_of(path) in _ENDINGS:
            return None  # its own reader says what is wrong, if anything is
        raise
    if header := find_header(head, sacct.is_header):
        return sacct.read_sacct(header, chain(head, lines))
    if header := find_header(head, pods.is_header):
        return pods.read_pods(header, chain(head, lines))
    return None


def read_workload(path: Path, columns: Sequence[str] = ()) -> Scenario:
    """`columns` maps a CSV's own column names, each as FIELD=COLUMN or FIELD=COLUMN:UNIT."""
    kind = kind_of(path)
    if columns and kind not in _TABLES:
        raise InputError(f"--column is for CSV files, and {path} is not one")
    mapping = parse_mapping(columns)
    try:
        if not columns and (path.is_file() or kind not in _ENDINGS) and (export := _read_export(path)):
            return export
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    is_scenario = path.suffix.lower() in DECODERS
    document = read_document(path, SCENARIO_BYTES) if is_scenario else None
    try:
        if is_scenario:
            return parse_scenario(document)
        if kind in _TABLES:
            return read_csv(read_lines(path, "it", LINE_CHARS), mapping)
        if kind == ".swf":  # only its comments hold anything but numbers
            return read_swf(read_lines(path, "it", LINE_CHARS, "replace"))
        if kind == ".jsonl":
            return scenario_from_log(decode_log(read_lines(path, "it", LINE_CHARS)))
        raise InputError(
            "the name must end in .toml, .yaml, .json, or .csv, .swf or .jsonl (also with .gz), "
            "unless the file is UTF-8 text from sacct, with its header"
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
