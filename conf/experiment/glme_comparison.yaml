# @package _global_
# The six zeroing networks on the six examples of their paper, from both starts.
defaults:
  - /zeroing
  - override /model: null
  - override /problem: null

task: papers.zeroing.compare_networks
objective: worst_distance

gain: 10.0
models: [tznn, gznn, nznnv1, nznnv2, nznnv3, dznn]
figures:
  full_rank: {examples: [glme1, glme2, glme3], start: first}
  rank_deficient: {examples: [glme4, glme5, glme6], start: first}
  rank_deficient_second_start: {examples: [glme4, glme5, glme6], start: second}
