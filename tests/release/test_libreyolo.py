"""LibreYOLO's own loader is the judge. It needs the full install, with torchvision, and is skipped without that."""

import pytest
import torch
from support.releases import METADATA, make_run

from ckptmgr import publish

pytest.importorskip("torchvision")
libreyolo = pytest.importorskip("libreyolo")


def detections(model, images):
    with torch.no_grad():
        return torch.cat([level.flatten() for level in model.eval()(images)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0), ("float16", 0.02)])
def test_a_release_computes_what_its_source_does(dtype, tolerance):
    torch.manual_seed(0)
    model, images = libreyolo.LibreYOLOX(None, size="n", nb_classes=2, device="cpu").model, torch.rand(2, 3, 64, 64)
    stem = model.backbone.backbone.stem.conv
    stem.conv.weight.data *= 6e4
    stem.bn.running_var *= 3.6e9  # as training on pixels of 0 to 255 leaves it, and too large for float16
    place = publish(make_run("run", {"model": dict(model.state_dict()), "metadata": METADATA}), dtype=dtype)
    loaded = libreyolo.LibreYOLO(place, device="cpu")
    assert (loaded.names, loaded._get_input_size()) in [({0: "red", 1: "blue"}, size) for size in (64, (64, 64))]
    assert torch.equal(loaded.model.backbone.backbone.stem.conv.bn.running_var, stem.bn.running_var)
    torch.testing.assert_close(detections(loaded.model, images), detections(model, images), rtol=0, atol=tolerance)
