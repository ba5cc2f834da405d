"""Runs each page's examples in order, in a folder that holds readings.csv.

That is every ```python block, and every `fasttucker` line of a ```sh block, unless the line above
the block is <!-- not run -->.
"""

import re
import shlex
from pathlib import Path

import pytest
import torch

from fasttucker.cli import main
from fasttucker.data import synthetic

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?<!<!-- not run -->\n)^```(python|sh|bash)\n(.*?)^```", re.DOTALL | re.MULTILINE
)


def examples(page):
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield code
        else:
            lines = (
                shlex.split(line, comments=True) for line in code.replace("\\\n", "").split("\n")
            )
            yield from (words[1:] for words in lines if words[:1] == ["fasttucker"])


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pooch.retrieve", lambda *_: pytest.fail("an example needs the network"))
    synthetic.readings().to_csv("readings.csv", index=False)
    namespace = {"__name__": "example"}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for example in examples(page):
            if isinstance(example, str):
                exec(compile(example, page.name, "exec"), namespace)
            else:
                with pytest.raises(SystemExit, match=r"^0$"):
                    main(example)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
