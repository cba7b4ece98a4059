# @package _global_
# The Cascaded Tanks benchmark: give data.path=dataBenchmark.csv.
defaults:
  - override /data: file

data:
  inputs: [uEst]
  outputs: [yEst]
  dt: 4.0
  start: 50
  test:
    inputs: [uVal]
    outputs: [yVal]
