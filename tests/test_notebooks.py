import nbformat
import pytest
from helpers import REPO, TINY
from nbclient import NotebookClient


@pytest.mark.parametrize(("number", "pictures"), [(1, 7), (2, 3), (3, 3), (4, 5), (5, 2)])
def test_notebooks_run_and_show_their_pictures(run_dir, number, pictures):
    notebook = nbformat.read(next(REPO.glob(f"notebooks/{number}-*.ipynb")), as_version=4)
    assert notebook.cells[1].source == "overrides = []"
    overrides = [*TINY, "mask_head.width=16", "mask_training.steps=20"] if number == 3 else TINY
    notebook.cells[1].source = f"overrides = {overrides}"
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
