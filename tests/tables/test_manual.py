"""The manual says what the tables say, and its links lead somewhere."""

import re

import pytest
from support import ROOT

from ckptconv._tables import limits
from ckptconv._tables.findings import CHANGES, FINDINGS
from ckptconv._tables.targets import TARGETS

PAGES = ["README.md", "SECURITY.md", "CHANGELOG.md"]
PAGES += sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))

LIMIT_ROWS = {
    "PICKLE_TENSORS": "Tensors",
    "PICKLE_STEPS": "Instructions",
    "PICKLE_OBJECTS": "Objects",
    "PICKLE_TEXT_BYTES": "Structure",
    "DEPTH": "Nesting",
    "PATH_CHARACTERS": "Paths",
    "DIMENSIONS": "Dimensions of a tensor",
    "STATE_DICT_NAMES": "Names in a module's state dict",
    "NESTED_CONTAINERS": "Containers inside each other (gzip, tar, zip)",
    "ZIP_MEMBERS": "Members of a zip archive (torch writes one for each storage)",
    "DIRECTORY_BYTES": "A zip or tar directory, or a config",
    "HEADER_BYTES": "A safetensors header",
    "HEADER_TENSORS": "Tensors in one safetensors file",
    "INDEX_BYTES": "A shard index",
    "MODEL_TENSORS": "Tensors in a sharded model",
    "JSON_DEPTH": "Nesting in a shard index or `config.json`",
    "SCRIPT_BYTES": "TorchScript code",
    "NESTED_PICKLES": "Checkpoints held as bytes inside each other",
}
LIMIT_SENTENCES = {
    "ALIASES": "is followed under at most {} paths",
    "MODEL_BUDGETS": "may have {} times the instructions",
    "FREE_BYTES": "may reach {} plus",
    "GROWTH": "plus {} times the bytes",
}


def page(name):
    return (ROOT / name).read_text("utf-8")


def rows(text):
    """The second cell of each row of a table, by the first."""
    return dict(re.findall(r"^\| (.+?) \| (.+?) \|", text, re.MULTILINE))


def prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text("utf-8"))


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_every_relative_link_resolves(name):
    path = ROOT / name
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(path)):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_manual_states_the_limits():
    manual = page("SECURITY.md")
    values = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert values.keys() == {"MIB", *LIMIT_ROWS, *LIMIT_SENTENCES}

    def spelled(name):
        value = values[name]
        return f"{value // limits.MIB} MiB" if name.endswith("BYTES") else f"{value:,}"

    for name, label in LIMIT_ROWS.items():
        assert re.match(r"[\d,]+( MiB)?", rows(manual)[label])[0] == spelled(name)
    for name, sentence in LIMIT_SENTENCES.items():
        assert sentence.format(spelled(name)) in " ".join(manual.split())


def test_the_manual_lists_every_kind_of_change_and_every_finding():
    changes, findings = (
        {key.strip("`"): cell for key, cell in rows(section).items() if key.startswith("`")}
        for section in page("docs/findings.md").split("## Findings")
    )
    assert changes.keys() == CHANGES.keys()
    assert findings == {code: usual.severity for code, usual in FINDINGS.items()}


def test_every_rule_of_a_target_gives_a_known_finding():
    codes = {rule.code for target in TARGETS.values() for rule in target.rules.values()}
    assert codes and codes <= FINDINGS.keys()
