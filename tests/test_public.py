"""Every public name is documented, with an example and all its arguments, and is in the reference."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import torchznn as tz

PACKAGES = ["", ".hopfield", ".clifford", ".learning", ".control.arm", ".control.predictive", ".zeroing.laws"]
PUBLIC = {
    name: getattr(package, name)
    for package in map(importlib.import_module, [f"torchznn{name}" for name in PACKAGES])
    for name in package.__all__
    if not inspect.ismodule(getattr(package, name))
} | {
    name: value
    for name, value in vars(tz.activations).items()
    if inspect.isclass(value) and issubclass(value, tz.activations.Activation)
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented(name):
    value = PUBLIC[name]
    assert ">>>" in value.__doc__
    text = " ".join(part.__doc__ or "" for part in getattr(value, "__mro__", [value]))
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    arguments = [key for key, item in signature.parameters.items() if item.kind not in variadic and key != "self"]
    assert [argument for argument in arguments if not re.search(rf"\b{argument}\b", text)] == []


def test_the_reference_lists_every_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in PUBLIC if not re.search(rf"`{name}\b", page)] == []
