import os
import shutil
import subprocess
import sys
import zipfile

from helpers import RCNN, REPO, TINY, metrics


def test_the_wheel_trains_from_any_folder(run_dir, tmp_path):
    shutil.copytree(REPO, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", ".", "source"], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {name.removeprefix("rcnn/") for name in wheel.namelist()}
        wheel.extractall("site")
    assert shipped >= {path.relative_to(REPO).as_posix() for path in REPO.glob("conf/**/*.*") if path.suffix != ".pyc"}

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = subprocess.check_output([sys.executable, "-c", "import rcnn.conf as c; print(c.__file__)"], env=environment)
    assert where.decode().startswith(str(tmp_path))
    subprocess.run([*RCNN, "train", *TINY, "run_dir=run"], env=environment, check=True)
    assert metrics(tmp_path / "run") == metrics(run_dir)
