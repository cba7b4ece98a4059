# @package _global_
# Recall pictures from noisy probes with a Hopfield network
defaults:
  - override /model: null
  - override /problem: null

task: hopfield.recall
objective: overlap

hopfield:
  path: null  # one pattern in each row, of +1 and -1 or of 1 and 0
  name: null  # which array of an .npz or .mat file
  layout: null  # rows or columns: whether the file lists its patterns along the first or the last axis
  size: 32  # the width of the built-in pictures
  rule: projection  # or hebb, storkey
  noise: 0.2  # the share of each probe that is flipped
  mode: serial
  order: null  # round robin, random, or a list of neurons
