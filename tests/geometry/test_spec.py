import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reparam.geometry.spec import Spec, literal, rounded


@given(st.floats(-1e12, 1e12), st.floats(1e-9, 1e9))
def test_rounding_stays_within_the_error(x, error):
    assert abs(float(literal(rounded(x, error))) - x) <= error + 2 * np.spacing(abs(x))


def test_it_drops_needless_digits():
    assert literal(rounded([1234.567, -0.0432], [10, 0.002])) == "[1230.0, -0.043]"


def test_any_name_stays_text_and_an_edit_shows():
    spec = Spec({(name := "a'] + 1/0 #\"\n"): ['"log"']})
    spec["b"] = "logit"
    assert eval(repr(spec), {}) == {name: "log", "b": "logit"}
