# A detector under Lightning, validated and released as its moving average. LibreYOLO loads release/model.pt.
#
#   LibreCheckpoint.from_config("configs/libreyolo_detector.yaml", "metadata.size=m")

directory: runs/${metadata.model_family}-${metadata.size}
monitor: metrics/mAP50-95
mode: max
keep_best: 3            # Enough for `ckptmgr average --best 3`.

ema:
  decay: 0.9998
  tau: 2000

metadata:
  model_family: yolox
  size: s
  task: detect
  imgsz: 640
  nc: 3
  names: [person, helmet, vest]
