# @package _global_
# The Silverbox benchmark: give data.path=SNLS80mV.csv.
defaults:
  - override /data: file

data:
  inputs: [V1]
  outputs: [V2]
  dt: 0.0016384
  rows: [40650, 105712]
  start: 50
  test:
    rows: [105712, 127400]
  test_arrow:
    rows: [100, 40575]
  test_arrow_no_extrapolation:
    rows: [100, 32100]
