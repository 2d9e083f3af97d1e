"""Every file, page and heading that the docs and the source name must exist."""

import re

import pytest

from tests.project import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_and_path_leads_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    paths = re.findall(r"[` ]((?:autofit|tests|benchmarks)/[\w/.]+)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_each_page_that_the_source_cites_exists():
    cited = {page for path in ROOT.glob("autofit/**/*.py") for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert cited
    assert [page for page in cited if not (ROOT / page).exists()] == []


def test_the_map_for_contributors_has_every_package():
    table = (ROOT / "CONTRIBUTING.md").read_text().partition("## Tests")[0]
    listed = {name for cell in re.findall(r"^\| (.*?) \|", table, re.M) for name in re.findall(r"`(\w+)/`", cell)}
    assert listed - {"autofit"} == {path.parent.name for path in ROOT.glob("autofit/*/__init__.py")}
