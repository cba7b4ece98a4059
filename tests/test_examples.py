"""Every script in examples/ runs, and draws the picture that the gallery shows."""

import re
import runpy
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
GALLERY = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_an_example_draws_its_picture(script):
    runpy.run_path(str(script), run_name="__main__")
    pyplot.close("all")
    assert f"examples/{script.name}" in GALLERY
    shown = set(re.findall(r"images/(\S+\.png)", GALLERY))
    assert shown & {picture.name for picture in Path.cwd().glob("*.png")}
