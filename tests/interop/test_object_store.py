from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from support import s3
from support.foreign import network, same, save, training_dict

from ckptmgr import load, publish
from ckptmgr.errors import NotFoundError
from ckptmgr.interop.verifying import verify_source
from ckptmgr.release.convert import convert


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_each_kind_of_source_is_read_from_s3(tmp_path, monkeypatch):
    save(training_dict(1), "here/old/weights/best.pt")
    save(training_dict(2, best_epoch=2), "here/old/weights/last.pt")
    convert("here/old", "here/a [1].ckpt")
    publish("here/old", "here/sharded", max_shard_size=100)
    dcp.save(network().state_dict(), checkpoint_id="here/dcp")
    with s3.serve(tmp_path) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        for path in filter(Path.is_file, Path("here").rglob("*")):
            server.client.put_object(Bucket=s3.BUCKET, Key=path.as_posix(), Body=path.read_bytes())
        there = f"s3://{s3.BUCKET}/here"
        for name in ("old", "old/weights/best.pt", "a [1].ckpt", "sharded", "dcp"):
            assert same(load(f"{there}/{name}"), load(f"here/{name}"))
            assert verify_source(f"{there}/{name}") == []
        back = convert(convert(f"{there}/old", f"{there}/run"), f"{there}/best.pt", which="best")
        assert same(load(back)["train_model"], training_dict(1)["train_model"])
        for absent in (f"{there}/ol", f"s3://{s3.BUCKET}"):
            with pytest.raises(NotFoundError):
                load(absent)
