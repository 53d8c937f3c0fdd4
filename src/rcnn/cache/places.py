"""Where things are kept when the user does not say."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def default_cache_dir() -> Path:
    return Path(os.environ.get("RCNN_CACHE_DIR") or user_cache_path("rcnn"))
