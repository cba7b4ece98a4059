import math
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from scipy.spatial.transform import Rotation

import torchznn as tz
from tests.control.arm.robots import PUMA_START, puma
from torchznn.control.arm import Circle, Waypoints
from torchznn.experiments.tasks.arm_start import Surroundings, start_and_circle


def read(text, encoding="utf-8"):
    Path("path.csv").write_text(text, encoding=encoding)
    return Waypoints.read("path.csv", 2.0)


def test_the_three_link_arm_ranks_the_networks(run_task):
    metrics, folder = run_task("simulate", "experiment=arm_networks", "points=101")
    *lagging, exact = metrics.values()
    assert [float(f"{error:.0e}") for error in lagging] == [4e-2, 2e-2, 1e-2, 6e-4]
    assert exact < 3e-8
    assert (folder / "comparison.png").is_file()


def test_the_built_in_arm_runs_a_circle(run_task):
    metrics, folder = run_task("simulate", "experiment=arm", "duration=2", "points=21", "limits.upper={joint2: 2}")
    assert metrics["error"] < 1e-6
    assert tz.load(folder / "motion.npz").limits[1].tolist() == [math.inf, 2, math.inf]


def test_a_urdf_starts_on_the_first_waypoint(run_task, shared_data):
    Path("path.csv").write_text("t,x,y,z,qw,qx,qy,qz\n1,0.4,0,0.4,0,1,0,0\n3,0.4,0.1,0.3,0,0.995,0.1,0\n")
    urdf = shared_data / "robots" / "ur5_robot.urdf"
    metrics, folder = run_task("simulate", "experiment=arm", f"urdf={urdf}", "end_link=tool0", "waypoints=path.csv")
    assert max(metrics["error"], metrics["rotation_error"]) < 1e-6
    assert tz.load(folder / "motion.npz").position[-1].tolist() == pytest.approx([0.4, 0.1, 0.3], abs=1e-6)


def test_a_chosen_start_keeps_the_elbow_above_ground_and_its_reach_is_named(run_task, shared_data):
    Path("path.csv").write_text("t,x,y,z\n0,0.4,0,0.3\n3,1.3,0.2,0.3\n")
    urdf = shared_data / "robots" / "ur5_robot.urdf"
    with pytest.raises(tz.SolverError, match="out of reach") as caught:
        run_task("simulate", "experiment=arm", f"urdf={urdf}", "end_link=tool0", "waypoints=path.csv", "points=11")
    assert caught.value.partial.skeleton[0, :, 2].min() >= 0


@pytest.mark.parametrize(
    "text",
    [
        "t,x,y,z\n0,0.1,0.2,0.3\n2,0.4,0.5,0.6\n",
        "0 0.1 0.2 0.3\n2 0.4 0.5 0.6\n",
        "Z;Y;X\n0,3;0,2;0,1\n0,6;0,5;0,4\n",
        "Time (ms),x （mm）,y_cm,z (m)\n0,100,20,0.3\n2000,400,50,0.6\n",
        "timestamp_ns,pos_x,pos_y,position.z\n0,0.1,0.2,0.3\n2000000000,0.4,0.5,0.6\n",
        "time_seconds,x (metres),y,z_pos\n0,0.1,0.2,0.3\n2,0.4,0.5,0.6\n",
        "t,x,y,z\ns,mm,mm,mm\n0,100,200,300\n2,400,500,600\n",
    ],
)
def test_waypoints_as_people_write_them(text):
    np.testing.assert_allclose(read(text)([0, 2]), [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])


def test_orientations_by_angles_and_by_quaternion_agree():
    angles = read("x,y,z,roll (deg),pitch (deg),yaw (deg)\n1,2,3,0,0,0\n1,2,3,30,20,10\n")(2.0)
    turn = Rotation.from_euler("xyz", [30, 20, 10], degrees=True)
    quaternion = read(f"x,y,z,qx,qy,qz,qw\n1,2,3,0,0,0,1\n1,2,3,{','.join(map(str, turn.as_quat()))}\n")(2.0)
    torch.testing.assert_close(angles, quaternion)
    np.testing.assert_allclose(angles[:3, :3], turn.as_matrix(), atol=1e-14)


@pytest.mark.parametrize(
    ("header", "last", "encoding"),
    [
        ("Roll [°],Pitch [°],Yaw [°]", "0,0,90", "cp1252"),
        ("roll_degrees,pitch_degrees,yaw_degrees", "0,0,90", "utf-8"),
        ("roll (rad),pitch (rad),yaw (rad)", f"0,0,{4.5 * math.pi}", "utf-8"),
        ("q_x,q_y,q_z,q_w", "0,0,0.707,0.707", "utf-8"),
    ],
)
def test_orientations_as_people_head_them(header, last, encoding):
    pose = read(f"x,y,z,{header}\n1,2,3,{last}\n2,2,3,{last}\n", encoding)(1.0)
    np.testing.assert_allclose(pose[:3, :3], [[0, -1, 0], [1, 0, 0], [0, 0, 1]], atol=1e-14)


def test_unused_columns_are_mentioned():
    with pytest.warns(UserWarning, match="gripper, x_speed"):
        assert read("x,y,gripper,x_speed\n1,2,3,4\n2,3,4,5\n").shape == (2,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,2,2\n1,2,3\n", "3 columns without names"),
        ("a,b\n0,1\n1,2\n", "needs columns named"),
        ("t,x,y\n0,1,2\n", "one waypoint"),
        ("t,x,y\n0,1,2\n0,2,3\n", "line 3: the time must increase"),
        ("t,x,y\n0,1,2\n1,,3\n2,2,3\n", "line 3: x must be"),
        ("x,y,height\n0,1,2\n1,2,3\n", "'height'.*may belong to the path"),
        ("elapsed_time,x,y\n0,1,2\n50,2,3\n", "'elapsed_time'.*may belong to the path"),
        ("x,y,z,rx,ry,rz\n0,1,2,0,3.14,0\n1,2,3,0,3.14,0\n", "'rx'.*may belong to the path"),
        ("x (mm),y,z\n0,1,2\n1,2,3\n", "only some of x, y, z"),
        ("x,y,z,roll,pitch,yaw\n0,1,2,0,0,0\n1,2,3,0,0,10\n", "look like degrees"),
        ("x (ft),y (ft)\n0,1\n1,2\n", "gives x in 'ft'"),
        ("x,y,z,qx,qy,qz\n0,1,2,0,0,0\n1,2,3,0,0,0\n", "has no qw"),
        ("x,y,z,qx,qy,qz,qw\n0,1,2,0,0,0,1\n1,2,3,0,0,0,0\n", "line 3.*length 1"),
        ("x,y,z,roll,pitch,yaw\n0,1,2,180,0,0\n1,2,3,180,0,0\n", "look like degrees"),
    ],
)
def test_bad_waypoints(text, message):
    with pytest.raises(tz.InputError, match=message):
        read(text)


IRB120 = [
    ((0, 0, 0), "0 0 1", (-2.88, 2.88)),
    ((0, 0, 0.29), "0 1 0", (-1.92, 1.92)),
    ((0, 0, 0.27), "0 1 0", (-1.92, 1.22)),
    ((0, 0, 0.07), "1 0 0", (-2.79, 2.79)),
    ((0.302, 0, 0), "0 1 0", (-2.09, 2.09)),
    ((0.072, 0, 0), "1 0 0", (-6.98, 6.98)),
]


def write_urdf(rows, tip=(0, 0, 0), tilt="0 0 0"):
    text = '<robot name="arm">' + "".join(f'<link name="l{i}"/>' for i in range(len(rows) + 2))
    for i, (xyz, axis, (lower, upper)) in enumerate([*rows, (tip, "0 0 1", (0, 0))]):
        text += (
            f'<joint name="j{i}" type="{"revolute" if i < len(rows) else "fixed"}"><parent link="l{i}"/>'
            f'<child link="l{i + 1}"/><origin xyz="{" ".join(map(str, xyz))}" rpy="{"0 0 0" if i else tilt}"/>'
            f'<axis xyz="{axis}"/><limit lower="{lower}" upper="{upper}" velocity="2"/></joint>'
        )
    Path("arm.urdf").write_text(text + "</robot>")


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_chosen_start_of_an_irb_120_can_draw_the_circle(hold, seed):
    write_urdf(IRB120)
    arm = tz.Arm.from_urdf("arm.urdf")
    q0, circle = start_and_circle(arm, None, 0.1, None, 10.0, hold, Surroundings(), seed)
    assert arm.track(circle, q0, np.linspace(0, 10, 21)).error.max() < 1e-6


@pytest.mark.parametrize(
    ("axis", "tilt", "length"),
    [("0 0 1", "0 0 0", 0.3), ("0 1 0", "0 0 0", 0.3), ("0 1 0", "0.4 0.2 1", 0.3), ("0 0 1", "0 0 0", 0.05)],
)
def test_a_planar_arm_gets_a_circle_in_its_own_plane_and_of_its_size(axis, tilt, length):
    write_urdf([((0, 0, 0.1), axis, (-2, 2)), ((length, 0, 0), axis, (-2.5, 2.5))], (length, 0, 0), tilt)
    arm = tz.Arm.from_urdf("arm.urdf")
    q0, circle = start_and_circle(arm, None, None, None, 10.0, False, Surroundings(), 0)
    motion = arm.track(circle, q0, np.linspace(0, 10, 21))
    assert motion.error.max() < 1e-6
    assert (motion.position[10] - motion.position[0]).norm() == pytest.approx(0.2 if length > 0.1 else 0.04)


def test_the_puma_560_under_a_law_past_a_sphere(run_task):
    law = "control.law={_target_: torchznn.Law, gain: 20, integral_gain: 100}"
    spheres = "spheres.centers=[0.3,0.3,1.0]", "spheres.radii=0.15"
    metrics, _ = run_task("simulate", "experiment=arm_puma560", "points=21", law, "control.noise=0.01", *spheres)
    assert metrics["final_error"] < 1e-7
    assert metrics["clearance"] >= 0


def test_the_figure_has_one_scale_and_shows_the_speed_limits():
    arm, q0 = puma().with_limits(max_velocity=0.2), PUMA_START
    figure = arm.track(Circle(arm.position(q0), 0.05, 10.0), q0, np.linspace(0, 10, 21)).plot()
    panels = {axes.get_title().split(",")[0]: axes for axes in figure.axes}
    scene, velocities = panels["Arm and path"], panels["Joint velocities"]
    scales = np.ptp([scene.get_xlim(), scene.get_ylim(), scene.get_zlim()], axis=1) / scene.get_box_aspect()
    np.testing.assert_allclose(scales, scales[0])
    assert {abs(line.get_ydata()[0]) for line in velocities.lines if len(line.get_ydata()) == 2} == {0.2}
    pyplot.close(figure)
