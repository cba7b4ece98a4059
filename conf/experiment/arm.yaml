# @package _global_
# Your own arm on a circle or on waypoints: give urdf=robot.urdf end_link=tool0, and perhaps waypoints=path.csv.
defaults:
  - override /model: null
  - override /problem: null

task: arm.follow
objective: error

urdf: null  # the planar three-link arm by default
end_link: null  # needed if the robot has several tips
root_link: null
dh:  # in place of urdf: the arguments of Arm.from_dh
  d: null
  a: null
  alpha: null
  theta: null
  modified: false
  kinds: null
  base: null
  tool: null
q0: null  # by default a start far from limits and singularities, from which the path can be followed
limits:  # each is a number, a list, or {joint: number}; null keeps the URDF's
  lower: null
  upper: null
  max_velocity: null
spheres:  # obstacles that the links keep clear of
  centers: null
  radii: null
  link_radius: 0.0

waypoints: null  # a table with the columns t, x, y, z, and perhaps qw, qx, qy, qz or roll, pitch, yaw
circle:  # through the end's start, if there are no waypoints
  radius: null  # 0.1, or less if the arm cannot draw that
  plane: null  # xy, zx and so on, or two directions; by default one in which the arm can draw it
  laps: 1
  hold_orientation: false
duration: 10.0  # of the circle, or of waypoints without times
points: 501

control:  # the arguments of Arm.track
  feedback: 10.0
  damping: 0.002
  drift_gain: 0.0
  tolerance: 0.001  # null follows a path out of reach as closely as the arm can
  weights: null  # [position, orientation]; [1, 0.001] keeps the position where the pose is out of reach
  law: null  # such as {_target_: torchznn.Law, gain: 10, integral_gain: 25}
  noise: null  # a number or a formula, or one for each coordinate
network:  # the arguments of Network
  model: null  # gnn, znn, nnn or imrnn; null solves for the pseudoinverse exactly
  gain: 10.0
  regularization: 2.0
  power: 3
