import json
from pathlib import Path

import pytest
from support.foreign import SCHEMA

from ckptmgr.interop.verifying import verify_source
from ckptmgr.schema import CheckpointMetadataError, export_metadata, validate_export_metadata

YOLO9 = {**SCHEMA, "model_family": "yolo9", "optimizer": "left behind"}
FIELDS = {
    "onnx": {"nms": True, "nms_conf": 0.25, "nms_iou": 0.45, "max_det": 300},
    "executorch": {"executorch_delegate": "XNNPACK", "executorch_version": "1.0", "executorch_delegate_partitions": 2},
    "mnn": {"format": "mnn", "mnn_version": "3.2", "mnn_backend": "cpu", "mnn_input_shape": [1, 3, 64, 64]}
    | {"mnn_input_names": ["images"], "mnn_output_names": ["output"], "mnn_batch": 1},
}


def exported(runtime):
    return export_metadata(YOLO9, runtime, **FIELDS[runtime])


def test_a_sidecar_has_json_types_and_both_spellings():
    sidecar = exported("mnn")
    assert json.loads(json.dumps(sidecar)) == sidecar
    assert (sidecar["names"], sidecar["nb_classes"], sidecar["model_size"]) == ({"0": "a", "1": "b"}, 2, "n")
    assert (sidecar["imgsz_h"], sidecar["imgsz_w"], sidecar["dynamic"]) == (64, 64, False)
    assert "optimizer" not in sidecar


def test_onnx_has_only_strings():
    properties = export_metadata(YOLO9, "onnx", imgsz=(32, 64), precision="fp16", **FIELDS["onnx"])
    assert all(isinstance(value, str) for value in properties.values())
    spelled = [properties[key] for key in ("dynamic", "half", "obb", "nms", "imgsz", "imgsz_h")]
    assert spelled == ["False", "True", "false", "true", "64", "32"]
    assert json.loads(properties["names"]) == {"0": "a", "1": "b"}


@pytest.mark.parametrize(
    ("runtime", "changes", "named"),
    [
        ("onnx", {"imgsz_w": None}, "together"),
        ("onnx", {"imgsz_h": "32", "model_family": "yolox"}, "must be equal"),
        ("onnx", {"nb_classes": "3"}, "nb_classes must equal nc"),
        ("onnx", {"max_det": None}, "nms needs max_det"),
        ("onnx", {"names": "[oops"}, "names"),
        ("onnx", {"interpolation": "nearest"}, "bicubic"),
        ("executorch", {"dynamic": None}, "dynamic"),
        ("executorch", {"dynamic": "True"}, "dynamic must be false"),
        ("executorch", {"precision": "fp16"}, "precision"),
        ("executorch", {"executorch_delegate": "coreml"}, "executorch_delegate"),
        ("mnn", {"format": None}, "format"),
        ("mnn", {"task": "pose"}, "task must be detect"),
        ("mnn", {"model_family": "yolox"}, "model_family"),
        ("mnn", {"mnn_input_names": ["a", "b"]}, "mnn_input_names"),
        ("mnn", {"mnn_input_shape": [1, 3, 64, 32]}, "input size"),
        ("mnn", {"mnn_batch": 2}, "mnn_batch"),
        ("mnn", {"names": {"0": "a"}}, "every class"),
    ],
)
def test_each_fault_is_named(runtime, changes, named):
    metadata = {key: value for key, value in (exported(runtime) | changes).items() if value is not None}
    (error,) = validate_export_metadata(metadata, runtime)
    assert named in error


def test_the_writer_is_strict():
    with pytest.raises(CheckpointMetadataError, match="mnn_version"):
        export_metadata(YOLO9, "mnn")
    with pytest.raises(CheckpointMetadataError, match="model_family"):
        export_metadata({})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("runtime", "model"), [("executorch", "model.pte"), ("mnn", "model.mnn")])
def test_verify_checks_sidecars(runtime, model, encoding):
    Path(model).write_bytes(b"graph")
    assert "missing its sidecar" in verify_source(model)[0]
    sidecar = Path(f"{model}.json")
    sidecar.write_text(json.dumps(exported(runtime), indent=1), encoding, newline="\r\n")
    assert verify_source(model) == verify_source(sidecar) == []
    sidecar.write_text(json.dumps({**exported(runtime), "dynamic": True}), encoding)
    assert "dynamic must be false" in verify_source(sidecar)[0]
    sidecar.write_text("[]")
    assert "JSON object" in verify_source(sidecar)[0]
