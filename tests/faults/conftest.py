import pytest
from support.disks import disk
from support.fault_fixtures import api, run, short_pauses, start, uninterrupted
from support.stops import slurm

__all__ = ["api", "disk", "run", "short_pauses", "slurm", "start", "uninterrupted"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "faults":
            item.add_marker(pytest.mark.filterwarnings("ignore::UserWarning"))
