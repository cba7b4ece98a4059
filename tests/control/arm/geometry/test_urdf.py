import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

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
MOUNT = '<joint name="mount" type="fixed"><parent link="world"/><child link="base"/></joint>'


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


FLAWS = [
    ("<transmission", "<xacro:include"),
    ("<transmission", '<xacro:imu port="${port}"/><transmission'),
    ('<capsule radius="1"', '<mesh filename="$(find R&D)/Gehäuse.stl"'),
    ('name="drone"', 'name="roll"'),
    ('type="floating"', 'type="spherical"'),
    ('<child link="camera"/>', '<child link="camera"/><origin xyz="${x} 0" quat="1"/><mimic joint="nobody"/>'),
    ('<parent link="base"/><child link="camera"/>', '<child link="lens"/>'),
    ('<link name="camera"/>', '<link name="camera"/><link name="camera"/><link/>'),
    ('effort="0"', 'effort="${torque}" lower="none"'),
    ("<axis", '<dynamics damping="high"/><axis'),
    ("</robot>", MOUNT + "</robot>"),
]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(FLAWS), unique=True), st.sampled_from(["utf-8", "cp1252", "utf-16"]))
def test_parts_that_the_kinematics_do_not_use_refuse_no_file(flaws, encoding):
    text = URDF
    for sound, flawed in flaws:
        text = text.replace(sound, flawed)
    arm = read(text, encoding=encoding)
    assert arm.upper.tolist() == [math.inf, 0.5]
    assert arm.position([0, 0.4]).tolist() == pytest.approx([0, 0.4, 0.1])


def joint(name, parent, child, lower=-1, upper=1, velocity=1, mimic=None, kind="prismatic"):
    follows = '<mimic joint="{}" multiplier="{}" offset="{}"/>'.format(*mimic) if mimic else ""
    return (
        f'<link name="{child}"/><joint name="{name}" type="{kind}"><parent link="{parent}"/><child link="{child}"/>'
        f'<limit lower="{lower}" upper="{upper}" velocity="{velocity}"/>{follows}</joint>'
    )


def robot(*joints, end_link="c"):
    return read(f'<robot><link name="a"/>{"".join(joints)}</robot>', end_link)


def limits(arm):
    return torch.stack([arm.lower, arm.upper, arm.max_velocity], 1).flatten().tolist()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.floats(0.2, 3), st.sampled_from([-1, 1]), st.floats(-0.5, 0.5), st.sampled_from("ab"))
def test_a_leader_and_its_follower_both_keep_their_limits(size, sign, offset, parent):
    arm = robot(
        joint("lead", "a", "b", -0.3, 0.4, 0.5), joint("follow", parent, "c", mimic=("lead", sign * size, offset))
    )
    q = torch.linspace(-1, 1, 20_001, dtype=torch.float64)
    allowed = q[(q >= -0.3) & (q <= 0.4) & ((sign * size * q + offset).abs() <= 1)].tolist()
    assert limits(arm) == pytest.approx([allowed[0], allowed[-1], min(0.5, 1 / size)], abs=2e-4)
    assert arm.position([0.1])[0] == pytest.approx(0.1 * (parent == "b") + 0.1 * sign * size + offset)


@pytest.mark.parametrize(("lower", "upper"), [(0, 0.8), (-0.01, 0.9), (0.1, 0.9), (0, 0)])
def test_a_mirrored_follower_does_not_freeze_its_leader(lower, upper):
    with pytest.warns(UserWarning, match="follow would leave lead"):
        arm = robot(joint("lead", "a", "b", 0, 0.8), joint("follow", "b", "c", lower, upper, mimic=("lead", -1, 0)))
    assert limits(arm) == [0, 0.8, 1]


def test_a_follower_of_a_follower_and_of_a_fixed_joint():
    arm = robot(
        joint("lead", "a", "side", -0.2, 0.2),
        joint("bolt", "a", "other", kind="fixed"),
        joint("middle", "a", "between", upper=0.3, mimic=("lead", 2, 0.1)),
        joint("still", "a", "b", mimic=("bolt", 5, 0.25)),
        joint("last", "b", "c", mimic=("middle", -1, 0)),
    )
    assert arm.joint_names == ["lead"] and limits(arm) == pytest.approx([-0.2, 0.1, 0.5])
    assert arm.position([0.05]).tolist() == pytest.approx([0.25 - 0.2, 0, 0])


@pytest.mark.parametrize(
    ("velocity", "upper", "message"), [(0, math.inf, "No limits.*turn"), (1, 0, "turn.*cannot move")]
)
def test_limits_of_zero_are_named(velocity, upper, message):
    with pytest.warns(UserWarning, match=message):
        assert robot(joint("turn", "a", "c", 0, 0, velocity)).upper.tolist() == [upper]


def test_a_macro_at_the_tip_is_named():
    with pytest.warns(UserWarning, match="ends at c, without what <xacro:gripper>"):
        robot(joint("turn", "a", "c"), '<link name="loose"/><xacro:gripper parent="c"/>', end_link=None)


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
        ({"text": URDF.replace("<origin", "<xacro:insert_block")}, "xacro template"),
        (
            {"text": URDF.replace("<transmission", "<xacro:include"), "end_link": "tool"},
            "no link 'tool'.*xacro template",
        ),
        ({"text": URDF.replace("</robot>", f"<xacro:if>{MOUNT}</xacro:if></robot>")}, "xacro template"),
        ({"text": URDF.replace("<axis", '<mimic joint="nobody"/><axis')}, "reach mimics 'nobody'"),
        ({"text": URDF.replace("<axis", '<mimic joint="reach"/><axis')}, "reach.*mimics itself"),
        ({"text": URDF.replace("<axis", '<axis xyz="1 0 0"/><axis')}, "reach.*two <axis>"),
        ({"text": URDF.replace('child link="camera"', 'child link="hand"')}, "hand is the child of 2"),
        ({"text": URDF.replace("0 0 0.1", "0 0 high")}, "roll"),
        ({"text": URDF.replace("0 0 0.1", "0 0 nan")}, "xyz of joint roll must be finite"),
        ({"text": URDF.replace("0 2 0", "0 0 0")}, "axis of joint reach is zero"),
        ({"text": URDF.replace('"0.5"', '"-0.5"')}, "reach has lower 0, upper -0.5"),
        ({"text": URDF.replace('parent link="base"', 'parent link="hand"')}, "form a loop"),
        ({"text": URDF.replace('parent link="base"', 'parent link="bse"')}, "parent 'bse'"),
        ({"text": URDF.replace('name="reach"', 'name="roll"')}, "share a name"),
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


def test_a_misspelt_child_does_not_shorten_the_arm():
    text = URDF.replace('<child link="upper"/>', '<child link="uper"/>')
    with pytest.raises(tz.InputError, match=r"roll .* 'uper'"):
        read(text)
    assert read(text, root_link="upper").joint_names == ["reach"]


@pytest.mark.parametrize("axis", ["<axis>0 2 0</axis>", '<axis rpy="0 2 0"/>'])
def test_an_axis_without_a_direction_is_not_taken_for_x(axis):
    with pytest.raises(tz.InputError, match=r"reach .* no direction"):
        read(URDF.replace('<axis xyz="0 2 0"/>', axis))


def test_of_a_leader_elsewhere_only_the_limits_count():
    leader = '<joint name="lead" type="prismatic"><origin xyz="${x} 0 0"/><limit upper="0.2" velocity="1"/></joint>'
    text = URDF.replace("<axis", '<mimic joint="lead"/><axis').replace('name="broken"/>', f'name="&nbsp;"/>{leader}')
    assert read(text).upper.tolist() == [math.inf, 0.2]
