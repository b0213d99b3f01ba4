"""The README's code runs, the references are complete, and no link is broken."""

import re
import sys
from pathlib import Path

import pytest
import typer.main

import admitq
from admitq.cli.app import app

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


@pytest.mark.parametrize(("name", "command"), typer.main.get_command(app).commands.items())
def test_the_cli_reference_names_each_command_and_flag(name, command):
    page = (ROOT / "docs/cli.md").read_text()
    row = next(line for line in page.splitlines() if re.search(rf"^\|[^|]*`{name}[ `]", line))
    for parameter in command.params:
        flag = [*parameter.opts[:1], *parameter.secondary_opts][-1]
        if flag.startswith("--") and flag not in ("--url", "--json"):
            assert f"`{flag}" in (page if name == "worker" else row)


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
