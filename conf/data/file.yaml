# Your own log: delimited text, .mat or .npz.
path: ???  # a file, or a list of files
inputs: null  # columns, by name or by number from 0
outputs: null
time: null  # the column of times, or else
dt: null  # the time step
rows: null  # [first,stop]
start: null  # the rows of a test record that start the model and are not scored

# Set any key to have the set; the others are the training data's. +data.test_NAME.path=... adds a test.
validation:
  path: null
  inputs: null
  outputs: null
  rows: null
test:
  path: null
  inputs: null
  outputs: null
  rows: null
