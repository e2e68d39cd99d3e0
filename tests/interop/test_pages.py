import re
from pathlib import Path

import pytest

from ckptmgr.schema.tasks import SPELLINGS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["reference/schema.md", "how-to/migrate.md"])
def test_the_python_blocks_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_every_alias_is_listed():
    listed = (DOCS / "reference/schema.md").read_text()
    words = {word.replace("\\~", joint) for word in re.findall(r"[\w\\~-]+", listed) for joint in "-_"}
    assert SPELLINGS.keys() <= words
