"""Write the networks of YOLO11n and RF-DETR Nano as ONNX files, with random weights, for `exported.py` to time.

Run it in an environment of its own that has `ultralytics`, `rfdetr` and `onnx`:

    python benchmarks/peer_graphs.py FOLDER
"""

import os
import sys
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "HF_HUB_OFFLINE": "1"}

from rfdetr import RFDETRNano
from ultralytics import YOLO

folder = Path(sys.argv[1]).resolve()
folder.mkdir(parents=True, exist_ok=True)
os.chdir(folder)
YOLO("yolo11n.yaml").export(format="onnx", imgsz=640, simplify=False)
RFDETRNano(pretrain_weights=None, device="cpu").export(output_dir=str(folder))
