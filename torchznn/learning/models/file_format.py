"""What identifies a model file, for both its writer and its reader."""

#: Version 2 added the kinds "state_space" and "plant", and the candidates and parameters of a report.
FORMAT_VERSION = 2
#: The entry of a file, or of a Lightning checkpoint, that holds the model.
KEY = "torchznn_model"
