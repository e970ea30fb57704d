"""Users' annotations may name what only a type checker imports."""

import sys

import pytest

import raygrad
from raygrad.arguments import taken_by

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")


def annotated():
    def train(config: Unimported = None):  # noqa: F821
        pass

    return train


def test_the_arguments_are_still_found():
    assert list(taken_by(annotated())) == ["config"]


def test_launch_says_how_to_send_such_a_function(tmp_path):
    with pytest.raises(raygrad.ConfigurationError, match=r"Unimported.*in quotes"):
        raygrad.launch(annotated(), storage_path=tmp_path)
