import re
import tomllib

from admitq.events.config_parser import config_document, parse_config
from support.launch import ROOT

PAGE = (ROOT / "docs" / "configuration.md").read_text()
ROWS = dict(re.findall(r"^\| `([a-z_.]+)` \| (.*?) \|", PAGE, re.M))


def test_the_page_describes_every_key_and_no_other():
    example = tomllib.loads(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])
    full = config_document(parse_config(example))
    keys = {*full["pool"], *full["queues"]["research"], *full["nodes"]["llm-0"], "adopt"} - {"defaults"}
    keys |= {*full["queues"]["customers/*"], *full["limits"]["llm"]} - {"defaults"}

    assert ROWS.keys() == keys | {f"defaults.{key}" for key in full["pool"]["defaults"]}


def test_the_pool_defaults_on_the_page_are_the_real_ones():
    plain = parse_config({})
    keys = ROWS.keys() & config_document(plain)["pool"].keys() | {"defaults.resources", "defaults.priority"}
    lines = [f"{key} = {ROWS[key].strip('`').replace(',', '')}" for key in keys]

    assert parse_config(tomllib.loads("\n".join(["[pool]", *lines]))) == plain
