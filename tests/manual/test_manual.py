"""The README's code runs, the references are complete, and no link is broken."""

import re
import sys
from pathlib import Path

import pytest
import typer.main

import admitq
from admitq.cli.app import build_app

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]


def block(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def test_the_readmes_program_runs_under_its_config(pool, tmp_path):
    pool.start(n1="cpu=1")
    (tmp_path / "pool.toml").write_text(block("toml"))
    pool.cli("apply", str(tmp_path / "pool.toml"))
    program = pool.spawn([sys.executable, "-c", block("python")])
    assert program.wait(90) == 0
    assert pool.log_of(program) == "3628800\n"
    assert pool.client.status().queues["research"].quota == {"gpu": 8}


@pytest.mark.parametrize(("name", "command"), typer.main.get_command(build_app()).commands.items())
def test_the_cli_reference_names_each_command_and_flag(name, command):
    page = (ROOT / "docs/cli.md").read_text()
    row = next(line for line in page.splitlines() if re.search(rf"^\|[^|]*`{name}[ `]", line))
    if "those of `submit`" in row:
        row += next(line for line in page.splitlines() if line.startswith("| `submit "))
    selectors = next(part for part in page.split("\n\n") if "[selectors]" in part)
    for parameter in command.params:
        flag = [*parameter.opts[:1], *parameter.secondary_opts][-1]
        if flag.startswith("--") and flag not in ("--url", "--json"):
            shared = str(getattr(parameter, "rich_help_panel", "")).startswith("Selectors")
            assert f"`{flag}" in (page if name == "worker" else selectors if shared else row)


def test_the_api_reference_names_all_that_is_public():
    page = (ROOT / "docs/api.md").read_text()
    members = [*vars(admitq.Client), *vars(admitq.AsyncClient), *admitq.Grant.__annotations__]
    public = [*admitq.__all__, *(name for name in members if not name.startswith("_"))]
    assert [name for name in public if not re.search(rf"`{name}[`(]", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_paths_that_a_page_names_exist(page):
    folders = "events|scheduler|workers|src|tests|docs|benchmarks|examples"
    paths = re.findall(rf"(?<![\w/])(?:{folders})/(?!s\b)[\w/.-]*[\w/]", page.read_text())  # not events/s
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_architecture_page_has_every_package_and_every_module_of_the_policy():
    page = (ROOT / "docs/architecture.md").read_text()
    tops = [ROOT / name for name in ("events", "scheduler", "workers", "src")]
    folders = [f"{file.parent.relative_to(ROOT)}/" for top in tops for file in top.rglob("__init__.py")]
    policy = [str(file.relative_to(ROOT)) for file in ROOT.glob("scheduler/policy/[a-z]*.py")]
    assert [path for path in (*folders, *policy) if f"`{path}`" not in page] == []


def test_the_tests_that_the_guarantees_cite_exist():
    cited = re.findall(r"`(test_\w+\.py)`((?:[:,] `[a-z_]+`)*)", (ROOT / "docs/guarantees.md").read_text())
    assert cited
    for file, names in cited:
        source = (ROOT / "tests/faults" / file).read_text()
        assert [
            name for name in re.findall(r"\w+", names) if not re.search(rf"def test_\w*{name}", source)
        ] == []
