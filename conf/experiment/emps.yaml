# @package _global_
# The EMPS benchmark: give data.path=DATA_EMPS.mat data.test.path=DATA_EMPS_PULSES.mat.
defaults:
  - override /data: file

data:
  inputs: [vir]
  outputs: [qm]
  dt: 0.001
  start: 20
  test:
    path: ???
