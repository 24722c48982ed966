import nbformat
import pytest
import torch
from launching import ROOT
from nbclient import NotebookClient


def plots(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_shortened_and_is_committed_with_its_plots(path, monkeypatch):
    if "fully_shard" in path.read_text() and torch.__version__ < "2.7":
        pytest.skip("its FSDP2 cannot run on a CPU")
    monkeypatch.setenv("AADL_SHORT", "1")
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, as_version=4)
    committed = plots(notebook)
    NotebookClient(notebook, timeout=200).execute(cwd=path.parent)
    assert plots(notebook) == committed >= 2
