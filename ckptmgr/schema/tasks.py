"""The closed set of tasks."""

# Each with its aliases, in which `~` stands for either `-` or `_`.
_ALIASES = {
    "detect": "detection det",
    "segment": "segmentation seg",
    "pose": "keypoint keypoints",
    "classify": "classification class cls",
    "gaze": "gaze~estimation",
    "semantic": "semantic~segmentation semseg sem",
    "obb": "",
    "point": "",
    "depth": "depth~estimation monodepth monocular-depth",
    "restore": "restoration deblur denoise sr super~resolution superresolution upscale",
    "panoptic": "panoptic~segmentation panseg pano",
    "matte": "matting background~removal rembg dis",
    "ocr": "text text~recognition",
    "edge": "edges boundary boundaries edge~detection",
    "normal": "normals surface~normal surface~normals",
    "embed": "embedding embeddings facial~recognition face~recognition recognition face faceid reid",
    "mesh": "body~mesh hmr human~mesh~recovery",
    "albedo": "albedo~estimation",
    "detect3d": "detection3d 3d-detection",
    "act": "action actions vla policy robot~policy",
}
TASKS = tuple(_ALIASES)
SPELLINGS = {
    spelling.replace("~", joint): task
    for task, aliases in _ALIASES.items()
    for spelling in (task, *aliases.split())
    for joint in "-_"
}


def canonical_task(task: object) -> str | None:
    """The schema's name for a task, such as `"detect"` for `"detection"`. None if it is no task."""
    return SPELLINGS.get(task.strip().lower()) if isinstance(task, str) else None
