import re
import runpy

import pytest
import torch

from convgen.codegen.specs import specfile
from tests.support import ROOT, write_spec

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_run_as_a_new_user_would_run_them(page, monkeypatch):
    monkeypatch.delenv("CONVGEN_BACKEND")
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # PyTorch's default
    code = "\n".join(blocks(page, "python"))
    assert "assert " in code
    exec(code, {})


def test_the_spec_in_the_manual_is_valid(tmp_path):
    (spec,) = specfile.load(write_spec(tmp_path, blocks(ROOT / "docs" / "specs.md", "toml")[0]))
    assert spec.output_shape(spec.shapes[0]) == (2, 8, 62, 991)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w/.]+)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("name", ["architecture", "padding", "sites"])
def test_the_pictures_show_todays_rules(name):
    assert runpy.run_path(ROOT / "docs" / f"{name}_figure.py")["draw"]() == (ROOT / "docs" / f"{name}.svg").read_text()


def test_the_architecture_names_only_files_and_folders_that_exist():
    named = re.findall(
        r"`([\w/]+(?:\.py|\.jinja|\.py\.jinja|\.toml|/))`", (ROOT / "docs" / "architecture.md").read_text()
    )
    tracked = [f"/{path.relative_to(ROOT)}" for top in ROOT.glob("[a-z]*") for path in top.rglob("*")]
    missing = [name for name in named if not any(f"/{name}" in path for path in tracked) and "NAME" not in name]
    assert len(named) > 50 and missing == []
