"""The caller's side of `run`: what of its surroundings goes with the job."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Formatter

from msgspec.structs import replace

from admitq.events.codec import encode
from admitq.events.errors import InputError
from admitq.events.names import quoted
from admitq.events.options import Options
from admitq.events.units import GPU, parse_quantities, parse_request
from admitq.workers.launch import ATTEMPT, INDEX, INSTALLATION, JOB, Launch

Variables = Mapping[str, str | None] | Iterable[str]
RUN_DEFAULTS = Options(resumable=True, torchrun=True)

# What finds programs and their libraries. The rest of an environment is one machine's, or secret.
_FINDERS = (
    *("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", *INSTALLATION),
    *("PYTHONPATH", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYENV_ROOT", "PYENV_VERSION"),
    *("UV_PROJECT_ENVIRONMENT", "CONDA_EXE", "MAMBA_ROOT_PREFIX", "CUDA_HOME", "CUDA_PATH"),
    *("JAVA_HOME", "CLASSPATH", "NODE_PATH", "PERL5LIB", "R_LIBS", "R_LIBS_USER", "JULIA_PROJECT"),
)
_SET_BY_NODE = (JOB, ATTEMPT, INDEX, "CUDA_VISIBLE_DEVICES")
_PLACEHOLDERS = ("job", "name", "index", "rank")
_WIDTH = re.compile(r"(\d{1,2}d?)?")
_LAUNCH_BYTES = 128 * 1024


def launch_here(env: Variables | None, output: str | os.PathLike[str] | None, name: str) -> Launch:
    try:
        folder = str(Path.cwd())
    except OSError as error:
        raise InputError(f"cannot tell the current folder ({error.strerror}); change to another") from None
    launch = Launch(folder=folder, env=_variables(env or ()))
    if output is not None:
        launch = _with_output(launch, os.fspath(output), name)
    try:
        size = len(encode(launch))
    except UnicodeEncodeError:
        raise InputError(
            "the folder, the output's path or a variable has bytes that are not text in this locale"
        ) from None
    if size > _LAUNCH_BYTES:
        raise InputError(f"the job's variables take {size:,} bytes; the limit is {_LAUNCH_BYTES:,}")
    return launch


def _variables(given: Variables) -> dict[str, str]:
    """No message shows a value."""
    found = {name: os.environ[name] for name in _FINDERS if name in os.environ}
    if isinstance(given, str):
        raise InputError("env must be a list of NAME or NAME=VALUE, or a dict")
    for name, value in given.items() if isinstance(given, Mapping) else map(_split, given):
        if not (isinstance(name, str) and re.fullmatch(r"[^\s=,\0]+", name)):
            raise InputError("--env takes one NAME or NAME=VALUE, with no space or comma in the name")
        if name in _SET_BY_NODE:
            raise InputError(f"--env cannot set {name}, which the node sets for each job")
        if value is None and name not in os.environ:
            raise InputError(f"--env names {quoted(name)}, which is not set here; export it, or add =VALUE")
        found[name] = os.environ[name] if value is None else value
        if not isinstance(found[name], str) or "\0" in found[name]:
            raise InputError(f"the value of {quoted(name)} must be text with no NUL in it")
    return found


def _split(entry: str) -> tuple[str, str | None]:
    name, equals, value = str(entry).partition("=")
    return name, value if equals else None


def _with_output(launch: Launch, path: str, name: str) -> Launch:
    launch = replace(launch, output=os.path.expanduser(path), name=name)
    try:
        fields = [found[1:] for found in Formatter().parse(path) if found[1] is not None]
        if not all(
            it in _PLACEHOLDERS and _WIDTH.fullmatch(spec or "") and not to for it, spec, to in fields
        ):
            raise ValueError
        filled = launch.output_path("job", 0)
    except ValueError:
        raise InputError(
            f"--output is {quoted(path)}; its placeholders are {{job}}, {{name}}, {{index}} and {{rank}}, "
            "and a brace itself is written twice"
        ) from None
    if "\0" in path or path.endswith("/") or os.path.isdir(filled or ""):
        raise InputError(f"--output must name a file, as in logs/{{job}}.log, not {quoted(path)}")
    return launch


def launched(
    options: Options, gpus: float | str | None, cpus: float | str | None, memory: str | None
) -> Options:
    """With the options that only `run` and `Executor` set. A node of format 1 gets no such job."""
    if memory is not None:
        # Slurm reads a bare number as megabytes, and `--resources` as bytes. Nobody means thousandths by "m".
        if not (memory := str(memory).strip())[-1:].isalpha():
            raise InputError(f"--memory is {quoted(memory)}; give it a unit, as in 512M, 4G or 16Gi")
        memory = re.sub("m$", "M", memory)
    given = {name: it for name, it in ((GPU, gpus), ("cpu", cpus), ("memory", memory)) if it is not None}
    parse_request(given, "resources")
    if twice := sorted(given.keys() & (options.resources or {})):
        raise InputError(f"--resources and a flag of its own both set {twice[0]}; leave one out")
    if given:
        options = replace(options, more_resources=parse_quantities(given, "resources", round_down=True))
    return replace(options, launched=True)
