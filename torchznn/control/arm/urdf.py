"""Reading the joints between two links of a URDF file."""

import contextlib
import io
import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from torchznn.control.arm.chain import MAX_JOINTS, Joint
from torchznn.core.errors import InputError, import_extra
from torchznn.core.files import PathLike, existing_file, reading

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
        joints.append(_convert(robot.joint_map[name]))
    if root_link is not None and link != root_link:
        raise InputError(f"In {file}, {end_link} does not hang from {root_link}. Give a root_link that it hangs from.")
    return joints[::-1]


def _parse(file: Path) -> Any:
    # Its chains round the origins to float32, ignore mimic joints and take z for a missing axis, so only
    # the parser of pytorch-kinematics is used.
    parser = import_extra("pytorch_kinematics.urdf_parser_py.urdf", "urdf", "Reading a URDF")
    with reading(file, "a URDF, which is XML"):
        source = ElementTree.fromstring(file.read_bytes().strip())
    if source.tag != "robot":
        raise InputError(f"{file} is not a URDF: its outer element is <{source.tag:.80}>, not <robot>.")
    if any("xacro}" in element.tag for element in source.iter()):
        raise InputError(f"{file} is a xacro template, not a URDF. Expand it first: xacro {file.name} > robot.urdf")
    # The parser refuses flaws in meshes, inertias and transmissions, none of which matter here.
    robot = ElementTree.Element("robot")
    for link in source.findall("link"):
        ElementTree.SubElement(robot, "link", link.attrib)
    for joint in source.findall("joint"):
        parts = [part for part in joint if part.tag in _KINEMATIC]
        ElementTree.SubElement(robot, "joint", joint.attrib).extend(parts)
    for limit in robot.iter("limit"):
        limit.attrib = {"velocity": "0", **limit.attrib, "effort": "0"}
    with reading(file, "a URDF"), contextlib.redirect_stderr(io.StringIO()):
        parsed = parser.URDF.from_xml_string(ElementTree.tostring(robot))
    if not parsed.joints:
        raise InputError(f"{file} is not the URDF of an arm: it has no joints.")
    if not len(parsed.joints) == len(parsed.joint_map) == len(parsed.parent_map):
        raise InputError(f"{file} is not a valid URDF: two of its joints share a name or a child link.")
    return parsed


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
