from functools import partial

import pytest
from support.cli import invoke


@pytest.fixture
def cli(capsys):
    return partial(invoke, capsys)
