import pytest

from gradwhy.text import words


@pytest.mark.parametrize(
    ("value", "text"),
    [(2.3, "2.30"), (999.4, "999"), (999.5, "1,000"), (-999.9, "-1,000"), (1250, "1,250"), (3.1e-5, "3.1e-05")],
)
def test_a_figure_is_written_as_a_loss_is_read(value, text):
    assert words.figure(value) == text
