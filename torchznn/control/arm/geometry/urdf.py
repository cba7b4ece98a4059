"""Reading the joints between two links of a URDF file."""

import contextlib
import io
import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

from torchznn.control.arm.geometry.joints import MAX_JOINTS, Joint
from torchznn.core.errors import InputError, import_extra
from torchznn.core.io.files import PathLike, existing_file, reading

MAX_URDF_BYTES = 16 * 2**20
_KINEMATIC = {"origin", "axis", "parent", "child", "limit", "mimic"}


def read_joints(path: PathLike, end_link: str | None, root_link: str | None) -> list[Joint]:
    """The joints from `root_link`, or from the robot's root, to `end_link`, or to the robot's only tip."""
    file = existing_file(path, MAX_URDF_BYTES)
    robot = _parse(file)
    links = list(robot.link_map)
    tips = [link for link in links if link not in robot.child_map]
    if end_link is None and len(tips) != 1:
        raise InputError(f"{file} has {len(tips)} tips, so name the end_link. The tips are {_listing(tips)}.")
    link = end_link = tips[0] if end_link is None else end_link
    for name in (end_link, root_link):
        if name is not None and name not in links:
            raise InputError(f"{file} has no link {name!r:.80}. Its links are {_listing(links)}.")
    joints: list[Joint] = []
    while link != root_link and link in robot.parent_map:
        name, link = robot.parent_map[link]
        if link not in robot.link_map:
            raise InputError(f"Joint {name} of {file} has the parent {link!r:.80}, which is not one of its links.")
        if len(joints) == 2 * MAX_JOINTS:
            raise InputError(f"The joints of {file} form a loop, or a chain beyond the limit of {len(joints):,}.")
        if (kind := robot.joint_map[name].type) in ("floating", "planar"):
            raise InputError(
                f"Joint {name} is {kind}, which no arm has. If the arm stands on it, give the root_link "
                f"{robot.joint_map[name].child}."
            )
        joints.append(_convert(robot.joint_map[name]))
    if root_link is not None and link != root_link:
        raise InputError(f"In {file}, {end_link} does not hang from {root_link}. Give a root_link that it hangs from.")
    return joints[::-1]


def _parse(file: Path) -> Any:
    # Its chains round the origins to float32, ignore mimic joints and take z for a missing axis, so only
    # the parser of pytorch-kinematics is used.
    parser = import_extra("pytorch_kinematics.urdf_parser_py.urdf", "urdf", "Reading a URDF")
    with reading(file, "a URDF, which is XML"):
        source = _read_xml(file.read_bytes())
    if source.tag != "robot":
        raise InputError(f"{file} is not a URDF: its outer element is <{source.tag:.80}>, not <robot>.")
    # The parser refuses flaws in meshes, inertias and transmissions, none of which matter here.
    robot = ElementTree.Element("robot")
    for link in source.findall("link"):
        _copy(link, robot)
    for joint in source.findall("joint"):
        bare = _copy(joint, robot)
        for part in joint:
            if part.tag in _KINEMATIC:
                _copy(part, bare)
    values = (value for element in robot.iter() for value in element.attrib.values())
    if any(element.tag.startswith("xacro:") for element in source.iter()) or any("${" in value for value in values):
        raise InputError(f"{file} is a xacro template, not a URDF. Expand it first: xacro {file.name} > robot.urdf")
    for joint in robot:
        if unknown := {key for origin in joint.iter("origin") for key in origin.attrib} - {"xyz", "rpy"}:
            raise InputError(
                f"The origin of joint {joint.get('name')} in {file} has {min(unknown)!r:.80}; give it by xyz and rpy."
            )
    for limit in robot.iter("limit"):
        limit.attrib = {"velocity": "0", **limit.attrib, "effort": "0"}
    with reading(file, "a URDF"), contextlib.redirect_stderr(io.StringIO()):
        parsed = parser.URDF.from_xml_string(ElementTree.tostring(robot))
    if not parsed.joints:
        raise InputError(f"{file} is not the URDF of an arm: it has no joints.")
    if not len(parsed.joints) == len(parsed.joint_map) == len(parsed.parent_map):
        raise InputError(f"{file} is not a valid URDF: two of its joints share a name or a child link.")
    return parsed


def _read_xml(data: bytes) -> ElementTree.Element:
    """XML as ROS reads it: comments may stand anywhere and hold anything, and prefixes need no declaration."""
    data = re.sub(rb"(?s)<!--.*?(?:-->|\Z)", lambda comment: b"\n" * comment[0].count(b"\n"), data)
    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.Parse(data.strip(), True)
    return builder.close()


def _copy(element: ElementTree.Element, parent: ElementTree.Element) -> ElementTree.Element:
    """A copy without children, and without other programs' attributes."""
    own = {key: value for key, value in element.attrib.items() if ":" not in key and key != "xmlns"}
    return ElementTree.SubElement(parent, element.tag, own)


def _convert(joint: Any) -> Joint:
    fields: dict[str, Any] = {"axis": joint.axis or (1.0, 0.0, 0.0)}
    if joint.origin:
        fields |= {"xyz": joint.origin.xyz, "rpy": joint.origin.rpy}
    if joint.limit:
        # CAD exporters write velocity="0" where none was entered.
        fields["max_velocity"] = joint.limit.velocity or math.inf
        if joint.type != "continuous":
            fields |= {"lower": joint.limit.lower, "upper": joint.limit.upper}
    if mimic := joint.mimic:
        fields["mimic"] = (mimic.joint, 1.0 if mimic.multiplier is None else mimic.multiplier, mimic.offset or 0.0)
    return Joint(joint.name, "revolute" if joint.type == "continuous" else joint.type, **fields)


def _listing(names: list[str]) -> str:
    return ", ".join(names[:200]) + ", ..." * (len(names) > 200)
