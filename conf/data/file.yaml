# Your own log: delimited text, a workbook, Parquet, .mat or .npz.
path: ???  # a file, or a list of files
inputs: null  # columns, by name or by number from 0
outputs: null
time: null  # the column of times, or else
dt: null  # the time step
rows: null  # [first,stop]
start: null  # the rows of a test record that start the model and are not scored

# Needed only where the file leaves them open.
sep: null  # comma, semicolon, tab, space or one character
decimal: null  # point or comma
header: infer  # the row of names, from 0, or null if there is none
encoding: null  # of text that is not Unicode, such as cp1252
sheet: null  # of a workbook, by name or by number from 0

# Set any key to have the set; the others are the training data's. +data.test_NAME.path=... adds a test.
validation:
  path: null
  inputs: null
  outputs: null
  rows: null
  sheet: null
test:
  path: null
  inputs: null
  outputs: null
  rows: null
  sheet: null
