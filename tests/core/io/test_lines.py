import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from torchznn.core.io.lines import Lines


@settings(max_examples=100)
@given(st.text("1, \xa0à°#\n\n", max_size=30), st.data())
def test_lines_are_those_of_split(text, data):
    lines, plain = Lines(text), text.split("\n")
    assert [lines[i] for i in range(len(lines))] == plain
    assert lines.hold_more_than(", \xa0").tolist() == [bool(line.strip(", \xa0")) for line in plain]
    assert lines.start_with("#").tolist() == [line.startswith("#") for line in plain]
    assert lines.end_with(",").tolist() == [line.endswith(",") for line in plain]
    chosen = sorted(data.draw(st.sets(st.integers(0, len(plain) - 1), min_size=1)))
    assert lines.joined(np.array(chosen)).decode() == "".join(plain[i] + "\n" for i in chosen)
