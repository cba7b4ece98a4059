import math
from pathlib import Path

import pytest
import torch

import torchznn as tz

URDF = """<?xml version="1.0" encoding="utf-8"?>
<robot name="toy" xmlns:xacro="http://www.ros.org/wiki/xacro">
  <link name="base"><visual><geometry><capsule radius="1"/></geometry></visual></link>
  <link name="upper"/><link name="hand"/><link name="camera"/>
  <joint name="roll" type="continuous">
    <parent link="base"/><child link="upper"/><origin xyz="0 0 0.1"/><limit velocity="0" effort="0"/>
  </joint>
  <joint name="reach" type="prismatic">
    <parent link="upper"/><child link="hand"/><axis xyz="0 2 0"/><limit upper="0.5" velocity="0.3" extra="1"/>
  </joint>
  <joint name="drone" type="floating"><parent link="base"/><child link="camera"/></joint>
  <transmission name="broken"/>
</robot>"""


def read(text=URDF, end_link="hand", encoding="utf-8", **options):
    Path("toy.urdf").write_text(text, encoding)
    return tz.Arm.from_urdf("toy.urdf", end_link, **options)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (URDF, "utf-8"),
        (URDF, "utf-8-sig"),
        ("\n  " + URDF, "utf-8"),
        (URDF.replace("utf-8", "utf-16"), "utf-16"),
        ("<!-- Licence\n-->\n" + URDF, "utf-8"),
        (URDF.replace("<transmission", "<!-- ---- 90° ---- --><transmission"), "cp1252"),
        (URDF.replace("<capsule", "<drake:capsule").replace("extra=", "drake:acceleration="), "utf-8"),
        (URDF.replace("xmlns:xacro", "xmlns"), "utf-8"),
    ],
)
def test_the_defaults_of_the_format(text, encoding, capsys):
    arm = read(text, encoding=encoding)
    assert arm.joint_names == ["roll", "reach"]
    assert [x.tolist() for x in (arm.lower, arm.upper, arm.max_velocity)] == [
        [-math.inf, 0],
        [math.inf, 0.5],
        [math.inf, 0.3],
    ]
    assert arm.position([0.3, 0.4]).tolist() == pytest.approx(
        [0, 0.4 * math.cos(0.3), 0.1 + 0.4 * math.sin(0.3)], abs=1e-15
    )
    assert capsys.readouterr().err == ""


def test_a_root_link_moves_the_base():
    assert read(root_link="upper").position([0.4]).tolist() == pytest.approx([0, 0.4, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"end_link": "tool0"}, "no link 'tool0'. Its links are base, upper, hand, camera"),
        ({"end_link": None}, "tips are hand, camera"),
        ({"end_link": "base"}, "joints that move"),
        ({"end_link": "camera"}, "drone is floating.*root_link camera"),
        ({"text": URDF.replace("0 0 0.1", "0 0 ${height}")}, "xacro template"),
        ({"text": URDF.replace("<origin", '<origin quat_xyzw="1 0 0 0"')}, "joint roll.*'quat_xyzw'"),
        ({"text": URDF.replace("<transmission", "<!-- <transmission")}, "cannot be read as a URDF"),
        ({"root_link": "camera"}, "does not hang from"),
        ({"text": "t,x\n1,2"}, "cannot be read as a URDF"),
        ({"text": "<mujoco/>"}, "not a URDF.*<mujoco>"),
        ({"text": URDF.replace("<transmission", "<xacro:include")}, "xacro template"),
        ({"text": URDF.replace("0 0 0.1", "0 0 high")}, "roll"),
        ({"text": URDF.replace("0 0 0.1", "0 0 nan")}, "xyz of joint roll must be finite"),
        ({"text": URDF.replace("0 2 0", "0 0 0")}, "axis of joint reach is zero"),
        ({"text": URDF.replace('"0.5"', '"-0.5"')}, "reach has lower 0, upper -0.5"),
        ({"text": URDF.replace('parent link="base"', 'parent link="hand"')}, "form a loop"),
        ({"text": URDF.replace('parent link="base"', 'parent link="bse"')}, "parent 'bse'"),
        ({"text": URDF.replace('name="drone"', 'name="roll"')}, "share a name"),
    ],
)
def test_bad_files(arguments, message):
    with pytest.raises(tz.InputError, match=message):
        read(**arguments)


@pytest.mark.parametrize(
    ("file", "end_link"),
    [("panda.urdf", "panda_hand_tcp"), ("panda.urdf", "panda_rightfinger"), ("ur5_robot.urdf", "tool0")],
)
def test_real_arms_match_pytorch_kinematics(shared_data, file, end_link):
    import pytorch_kinematics as pk

    path = shared_data / "robots" / file
    arm = tz.Arm.from_urdf(path, end_link)
    chain = pk.build_serial_chain_from_urdf(path.read_bytes(), end_link).to(dtype=torch.float64)
    q = torch.randn(5, chain.n_joints, dtype=torch.float64)
    J, pose = chain.jacobian(q, ret_eef_pose=True)
    # It rounds the origins to float32.
    torch.testing.assert_close(arm.pose(q), pose, rtol=0, atol=2e-6)
    torch.testing.assert_close(arm.jacobian(q), J, rtol=0, atol=2e-6)
    assert arm.upper.tolist() == pytest.approx(chain.get_joint_limits()[1])
