# @package _global_
# The PUMA 560 from its Denavit–Hartenberg table, on a circle with its orientation held.
defaults:
  - arm

dh:
  d: [0.6718, 0, 0.15005, 0.4318, 0, 0]
  a: [0, 0.4318, 0.0203, 0, 0, 0]
  alpha: [1.5707963267948966, 0, -1.5707963267948966, 1.5707963267948966, -1.5707963267948966, 0]
limits:
  lower: [-2.79, -1.92, -2.36, -4.64, -1.75, -4.64]
  upper: [2.79, 1.92, 2.36, 4.64, 1.75, 4.64]
circle:
  hold_orientation: true
