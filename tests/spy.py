"""`rcnn`, noting each rank's batches, searches and encodings in spy-RANK.jsonl."""

import json
from pathlib import Path

from rcnn import ranks
from rcnn.cache.entries import Cache
from rcnn.cli.app import main
from rcnn.finetune.module import RegionClassifier

write, training_step = Cache.write, RegionClassifier.training_step


def note(*event):
    with Path(f"spy-{ranks.index()}.jsonl").open("a") as stream:
        print(json.dumps(event), file=stream)


def noted_write(cache, key, tensors):
    note(key.kind, key.digest)
    write(cache, key, tensors)


def noted_step(module, batch):
    for label, sample in zip(batch["labels"].tolist(), batch["samples"], strict=True):
        note("region", module.global_step, label, sample[:, ::7, ::7].flatten()[::5].tolist())
    return training_step(module, batch)


Cache.write, RegionClassifier.training_step = noted_write, noted_step
main()
