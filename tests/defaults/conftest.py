import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "defaults":
            item.add_marker(pytest.mark.filterwarnings("ignore"))


@pytest.fixture(params=["manager", "callback"])
def api(request):
    return request.param


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
