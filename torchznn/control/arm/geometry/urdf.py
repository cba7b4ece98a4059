"""Reading the joints between two links of a URDF file.

Only those joints, and the ones that they mimic, are looked at. A flaw anywhere else does not refuse the file.
"""

import contextlib
import dataclasses
import math
import re
import warnings
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from torchznn.control.arm.geometry.joints import MAX_JOINTS, Joint
from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike, existing_file, reading
from torchznn.core.io.text import decode

MAX_URDF_BYTES = 16 * 2**20
MAX_FOLLOWERS = 100
# The parts of a joint that say where it is, which way it moves, and how far.
_PLACE, _DIRECTION, _TRAVEL = ("origin", "parent", "child"), ("axis",), ("limit", "mimic")
_XACRO_VALUE = re.compile(r"\$[{(]")


@dataclasses.dataclass
class _Robot:
    """A URDF's elements, by the names that refer to them."""

    file: Path
    links: list[str]
    by_name: dict[str, list[Element]]
    by_child: dict[str, list[Element]]
    templates: list[Element]  # xacro's elements, which nothing has expanded

    def refuse(self, message: str) -> InputError:
        """An error which, if the file has xacro's elements, says that they may be the cause."""
        return InputError(f"{message} {_expand_first(self.file)}" if self.templates else message)


def read_joints(path: PathLike, end_link: str | None, root_link: str | None) -> list[Joint]:
    """The joints from `root_link`, or from the robot's root, to `end_link`, or to the robot's only tip."""
    robot = _read_robot(existing_file(path, MAX_URDF_BYTES))
    if end_link is None:
        end_link = _only_tip(robot)
    for name in (end_link, root_link):
        if name is not None and name not in robot.links:
            raise robot.refuse(f"{robot.file} has no link {name!r:.80}. Its links are {_listing(robot.links)}.")
    chain = _chain(robot, end_link, root_link)
    if len({element.get("name") for element in chain}) < len(chain):
        raise InputError(f"{robot.file} is not a valid URDF: two joints on the way to {end_link} share a name.")
    if root_link is None and chain:
        _require_whole(robot, _link(chain[0], "parent"))
    notes: list[str] = []
    joints = [_joint(robot, element, notes) for element in chain]
    for note in dict.fromkeys(notes):
        warnings.warn(f"{robot.file}: {note}", stacklevel=3)
    return joints


def _read_robot(file: Path) -> _Robot:
    with reading(file, "a URDF, which is XML"):
        root = _read_xml(file.read_bytes())
    if root.tag != "robot":
        raise InputError(f"{file} is not a URDF: its outer element is <{root.tag:.80}>, not <robot>.")
    links = list(dict.fromkeys(link.get("name", "") for link in root.findall("link")))
    robot = _Robot(file, links, defaultdict(list), defaultdict(list), [x for x in root if _is_xacro(x)])
    for joint in root.findall("joint"):
        robot.by_name[joint.get("name", "")].append(joint)
        robot.by_child[_link(joint, "child")].append(joint)
    if not robot.by_name:
        raise robot.refuse(f"{file} is not the URDF of an arm: it has no joints.")
    return robot


def _read_xml(data: bytes) -> Element:
    """XML as ROS reads it: comments may hold anything, & may stand alone, and prefixes need no declaration."""
    # Text that merely claims to be UTF-16 is common, and could not match these bytes if the claim were true.
    declared = re.match(rb"""\s*<\?xml[^>]*encoding=["'](?!(?i:utf))([\w-]+)""", data)
    text = decode(data, declared[1].decode() if declared else None, "replace")
    text = re.sub(r"(?s)<!--.*?(?:-->|\Z)", lambda comment: "\n" * comment[0].count("\n"), text)
    text = re.sub(r"<\?xml\s[^>]*>", "", text)
    text = re.sub(r"&(?!#?\w+;)", "&amp;", text)
    builder, parser = TreeBuilder(), expat.ParserCreate()
    # An entity of HTML, such as &nbsp;, is then passed over.
    parser.UseForeignDTD(True)
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.Parse(text.rstrip("\0\x1a"), True)
    return builder.close()


def _is_xacro(element: Element) -> bool:
    return element.tag.startswith("xacro:")


def _expand_first(file: Path) -> str:
    return f"{file} is a xacro template, not a URDF. Expand it first: xacro {file.name} > robot.urdf"


def _link(joint: Element, role: str) -> str:
    element = joint.find(role)
    return "" if element is None else element.get("link", "")


def _only_tip(robot: _Robot) -> str:
    parents = {_link(joint, "parent") for joints in robot.by_name.values() for joint in joints}
    tips = [link for link in robot.links if link not in parents and link in robot.by_child]
    if not tips and (loose := _loose_joints(robot)):
        raise robot.refuse(_loose_end(robot, loose[0]))
    if len(tips) != 1:
        raise robot.refuse(f"{robot.file} has {len(tips)} tips, so name the end_link. The tips are {_listing(tips)}.")
    for template in robot.templates:
        if any(tips[0] in element.attrib.values() for element in template.iter()):
            warnings.warn(
                f"{robot.file}: the arm ends at {tips[0]}, without what <{template.tag}> may add there.", stacklevel=4
            )
    return tips[0]


def _chain(robot: _Robot, end_link: str, root_link: str | None) -> list[Element]:
    file, links = robot.file, set(robot.links)
    chain: list[Element] = []
    link = end_link
    while link != root_link and link in robot.by_child:
        joint, *others = robot.by_child[link]
        if others:
            raise InputError(f"{file} is not a valid URDF: {link} is the child of {len(others) + 1} joints.")
        if len(chain) == 2 * MAX_JOINTS:
            raise InputError(f"The joints of {file} form a loop, or a chain beyond the limit of {len(chain):,}.")
        name, kind = joint.get("name"), joint.get("type")
        if kind in ("floating", "planar"):
            raise InputError(
                f"Joint {name} is {kind}, which no arm has. If the arm stands on it, give the root_link {link}."
            )
        link = _link(joint, "parent")
        # Gazebo's files hang a robot from "world" without declaring that link.
        if link not in links and link != "world":
            raise robot.refuse(f"Joint {name} of {file} has the parent {link!r:.80}, which is not one of its links.")
        chain.append(joint)
    if root_link is not None and link != root_link:
        raise robot.refuse(
            f"In {file}, {end_link} does not hang from {root_link}. Give a root_link that it hangs from."
        )
    unexpanded = (joint for template in robot.templates for joint in template.iter("joint"))
    if root_link is None and any(_link(joint, "child") == link for joint in unexpanded):
        raise InputError(_expand_first(file))
    return chain[::-1]


def _loose_joints(robot: _Robot) -> list[Element]:
    """The joints whose child is none of the links."""
    links = set(robot.links)
    return [joint for child, joints in robot.by_child.items() if child not in links for joint in joints]


def _loose_end(robot: _Robot, joint: Element) -> str:
    child = _link(joint, "child")
    return f"Joint {joint.get('name')} of {robot.file} has the child {child!r:.80}, which is not one of its links."


def _require_whole(robot: _Robot, root: str) -> None:
    """A misspelt child cuts the robot in two, and the chain would begin at the cut."""
    parents = {_link(joint, "parent") for joints in robot.by_name.values() for joint in joints}
    other_roots = (parents & {*robot.links, "world"}) - robot.by_child.keys() - {root, ""}
    if other_roots and (loose := _loose_joints(robot)):
        raise robot.refuse(f"{_loose_end(robot, loose[0])} Correct it, or give the root_link {root} to begin there.")


class _Parts:
    """The attributes of a joint's origin, axis, limit and so on, without those of other programs."""

    def __init__(self, file: Path, joint: Element, used: tuple[str, ...]) -> None:
        self.file = file
        self.name = joint.get("name", "")
        self.attributes: dict[str, dict[str, str]] = {}
        for element in joint:
            # A macro or a block inside a joint may stand for its origin or its limits.
            if _is_xacro(element):
                raise InputError(_expand_first(file))
            if element.tag in used:
                own = {key: value for key, value in element.attrib.items() if ":" not in key and key != "xmlns"}
                if self.attributes.setdefault(element.tag, own) != own:
                    raise InputError(f"Joint {self.name} of {file} has two <{element.tag}>; keep one.")

    def __getitem__(self, part: str) -> dict[str, str]:
        return self.attributes.get(part, {})

    def numbers(self, part: str, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        text = self[part].get(key, "")
        if _XACRO_VALUE.search(text):
            raise InputError(_expand_first(self.file))
        with contextlib.suppress(ValueError):
            values = tuple(map(float, text.split())) or default
            if len(values) == len(default):
                return values
        wanted = "a number" if len(default) == 1 else "three numbers with spaces between them"
        raise InputError(
            f"In {self.file}, {key} in the <{part}> of joint {self.name} must be {wanted}; got {text!r:.80}."
        )

    def number(self, part: str, key: str, default: float = 0.0) -> float:
        return self.numbers(part, key, (default,))[0]


def _joint(robot: _Robot, element: Element, notes: list[str], followers: int = 0) -> Joint:
    """A joint, with the one that it mimics. `followers` counts those that led here."""
    kind = element.get("type", "").strip() or "without a type"
    # A leader lends only its travel. If it lies in the chain, it is read there too.
    geometry = () if followers else _PLACE + _DIRECTION
    parts = _Parts(robot.file, element, _PLACE if kind == "fixed" and not followers else geometry + _TRAVEL)
    name = parts.name
    if unknown := parts["origin"].keys() - {"xyz", "rpy"}:
        raise InputError(
            f"The origin of joint {name} in {robot.file} has {min(unknown)!r:.80}; give it by xyz and rpy."
        )
    xyz = parts.numbers("origin", "xyz", (0.0, 0.0, 0.0))
    rpy = parts.numbers("origin", "rpy", (0.0, 0.0, 0.0))
    if kind == "fixed":
        return Joint(name, kind, xyz, rpy)
    if "axis" in parts.attributes and not parts["axis"].get("xyz", "").strip():
        raise InputError(f'The <axis> of joint {name} in {robot.file} has no direction; give it as in xyz="0 0 1".')
    axis = parts.numbers("axis", "xyz", (1.0, 0.0, 0.0))
    # CAD exporters write 0 for each limit that was not entered.
    speed = parts.number("limit", "velocity") or math.inf
    lower, upper = (-math.inf, math.inf) if kind == "continuous" else _range(parts)
    mimic = None
    if parts["mimic"]:
        if followers == MAX_FOLLOWERS:
            raise InputError(f"Joint {name} of {robot.file} mimics itself, directly or through others.")
        leader = _joint(robot, _leader(robot, name, parts["mimic"].get("joint", "")), notes, followers + 1)
        mimic = (leader, parts.number("mimic", "multiplier", 1.0), parts.number("mimic", "offset"))
    elif lower == upper:
        notes.append(f"Joint {name} has {lower:g} as both its limits, so it cannot move.")
    elif kind != "continuous" and not (parts.number("limit", "lower") or parts.number("limit", "upper")):
        notes.append(f"No limits were entered for joint {name}, so it has none. Set them with with_limits.")
    return Joint(name, "revolute" if kind == "continuous" else kind, xyz, rpy, axis, lower, upper, speed, mimic)


def _range(parts: _Parts) -> tuple[float, float]:
    lower, upper = parts.number("limit", "lower"), parts.number("limit", "upper")
    # Two limits of 0 lock a joint only if someone has filled in its speed too.
    entered = parts["limit"].keys() & {"lower", "upper"} and parts.number("limit", "velocity")
    return (lower, upper) if lower or upper or entered else (-math.inf, math.inf)


def _leader(robot: _Robot, follower: str, name: str) -> Element:
    found = robot.by_name.get(name, [])
    if len(found) != 1:
        raise robot.refuse(
            f"Joint {follower} mimics {name!r:.80}, and {robot.file} has {len(found) or 'no'} joints of that name."
        )
    return found[0]


def _listing(names: list[str]) -> str:
    return ", ".join(names[:200]) + ", ..." * (len(names) > 200)
