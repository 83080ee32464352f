"""The reference with a vision tower, and an image processor that suits it."""

import json

from tests.support.references import Reference

QWEN_VL = Reference("bridge-qwen25-vl")


def write_image_processor(folder):
    settings = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2_5_VLProcessor",
        "patch_size": 4,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.48, 0.46, 0.41],
        "image_std": [0.27, 0.26, 0.28],
        "min_pixels": 64,
        "max_pixels": 4096,
    }
    folder.mkdir()
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder
