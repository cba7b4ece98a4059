# @package _global_
# Store and recall your own patterns: hopfield.path=FILE
defaults:
  - override /model: null
  - override /problem: null

task: hopfield.recall
objective: overlap

hopfield:
  path: ???  # one pattern in each row, of +1 and -1 or of 1 and 0
  name: null  # which array of an .npz or .mat file
  layout: null  # rows or columns: whether the file lists its patterns along the first or the last axis
  rule: projection  # or hebb, storkey
  noise: 0.2  # the share of each probe that is flipped
  mode: serial
  order: null  # round robin, random, or a list of neurons
