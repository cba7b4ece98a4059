"""What conf/ offers to each command, for `--help` and for messages."""

import functools
import sys
from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONFIGS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

COMMANDS = {
    "simulate": (
        "Solve a time-varying equation, track a robot's path, or run a Hopfield or Clifford network.",
        "model=dznn problem=glme5 model.gain=100",
        "problem=file problem.path=mine.yaml",
        "-m model=gznn,nznnv1,dznn problem=glme2,glme4",
    ),
    "train": (
        "Learn a plant from data with a neural integrator, predict with it, or control it.",
        "data=file data.path=log.csv data.inputs=[u] data.outputs=[y] data.dt=4",
        "experiment=orbit_control",
        "-m model=etuni,rknn seed=0,1,2",
    ),
}


def program(command: str) -> str:
    """How this user would type a command."""
    return f"torchznn-{command}" if Path(sys.argv[0]).name.startswith("torchznn-") else f"python {command}.py"


@functools.cache
def _read(name: str) -> dict[str, Any]:
    file = CONFIGS / f"{name}.yaml"
    return (yaml.safe_load(file.read_text(encoding="utf-8")) or {}) if file.is_file() else {}


def groups(name: str) -> list[str]:
    """The groups that a config chooses from or overrides."""
    keys = [key for entry in _read(name).get("defaults", []) if isinstance(entry, dict) for key in entry]
    return [key.split()[-1].lstrip("/") for key in keys if "hydra/" not in key and "@" not in key]


def _is_learned(model: str) -> bool:
    config = _read(f"model/{model}")
    bases = [entry for entry in config.get("defaults", []) if isinstance(entry, str) and entry != "_self_"]
    return config.get("_target_", "").startswith("torchznn.learning.") or any(map(_is_learned, bases))


def serves(command: str, group: str, option: str) -> bool:
    """Whether an option is one for this command. The two share the folders of experiments and of models."""
    if group not in groups(command):
        return False
    if group == "model":
        return _is_learned(option) == (command == "train")
    return set(groups(f"{group}/{option}")) <= set(groups(command)) if group == "experiment" else True


def options(command: str, group: str) -> dict[str, str]:
    """The command's options in a group, each with the first line of comment in its file."""
    found = {}
    for file in sorted((CONFIGS / group).glob("[!_]*.yaml")):
        if serves(command, group, file.stem):
            lines = file.read_text(encoding="utf-8").splitlines()
            comments = (line.lstrip("# ") for line in lines if line.startswith("#") and "@package" not in line)
            found[file.stem] = next(comments, "")
    return found


def overview(command: str) -> str:
    """The head of `--help`, as a template for `string.Template`."""
    purpose, *examples = COMMANDS[command]
    lines = [purpose, "", *(f"  {program(command)} {example}".rstrip() for example in ["", *examples]), ""]
    lines += [
        "Each run gets a folder under logs/, which hydra.run.dir= moves; `tensorboard --logdir logs` compares them.",
        "-m sweeps over lists of values; hydra/launcher=joblib uses all cores, and hydra/launcher=slurm a cluster.",
    ]
    for group in groups(command):
        found = options(command, group)
        width = max(map(len, found), default=0)
        lines += ["", f"{group}=", *(f"  {name:{width}}  {text}".rstrip() for name, text in found.items())]
    return "\n".join(lines).replace("$", "$$")
