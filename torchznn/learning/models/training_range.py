"""The range of the training data, outside which a model is a guess."""

#: A value counts as outside the training range beyond this share of the range's width.
RANGE_MARGIN = 0.05


class RangeWarning(UserWarning):
    """A simulation left the range of the training data, outside which the model is a guess.

    >>> issubclass(tz.learning.RangeWarning, UserWarning)
    True
    """
