"""Releases: the weights alone, in files that other programs load."""

from ckptmgr.release.averaging import average
from ckptmgr.release.publishing import publish

__all__ = ["average", "publish"]
