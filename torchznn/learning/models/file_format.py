"""What identifies a model file, for both its writer and its reader."""

FORMAT_VERSION = 1
#: The entry of a file, or of a Lightning checkpoint, that holds the model.
KEY = "torchznn_model"
