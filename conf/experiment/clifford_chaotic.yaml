# @package _global_
# Two chaotic Cl(0,3) neurons that only the matrix inequality certifies; timescale=real, discrete or hybrid.
defaults:
  - clifford_file
  - /timescale: real
  - _self_

network:
  path: null
  algebra: [0, 3]
  C: 1.0
  A:
    - - [4, -1, 2, 4, -4, 0, 2, 1]
      - [3, 2, -4, 3, -4, -1, 0, -3]
    - - [-4, 0, 3, -3, -1, -1, 4, 3]
      - [-2, -2, -2, 2, 3, 2, -4, 4]
  B:
    - - [-2, 1, 2, 0, -1, 0, 0, -1]
      - [1, 0, -1, 0, 0, 1, -2, -1]
    - - [0, -2, 2, 0, 0, 2, 0, 0]
      - [1, 0, -1, 2, -2, -1, 1, 1]
  G:
    - - [-0.5, 0.0, 0.5, 0.0, 0.0, 0.5, 0.5, -0.5]
      - [0.0, 0.0, -0.5, 0.0, -0.5, 0.5, -0.5, 0.5]
    - - [0.0, 0.5, -0.5, 0.0, -0.5, -0.5, -0.5, -0.5]
      - [-0.5, 0.0, -0.5, 0.5, 0.5, 0.5, 0.0, -0.5]
  activation: 0.5 * tanh(x / 2)
  lipschitz: 0.25
  kernel: 2.0
  k1: 10.0
  k2: 0.1
  k3: 0.1
  k4: 0.1
  x0:
    - [cos(0), cos(1), cos(2), cos(3), cos(4), cos(5), cos(6), cos(7)]
    - [cos(8), cos(9), cos(10), cos(11), cos(12), cos(13), cos(14), cos(15)]
  y0:
    - [sin(0), sin(1), sin(2), sin(3), sin(4), sin(5), sin(6), sin(7)]
    - [sin(8), sin(9), sin(10), sin(11), sin(12), sin(13), sin(14), sin(15)]
