import nbformat
import torch
from launching import ROOT
from nbclient import NotebookClient


def plots(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


def test_the_notebooks_run_shortened_and_are_committed_with_their_plots(monkeypatch):
    """In one kernel, which spares two imports of torch, with its names cleared in between."""
    monkeypatch.setenv("AADL_SHORT", "1")
    monkeypatch.delenv("MPLBACKEND")
    paths = sorted(ROOT.glob("notebooks/*.ipynb"))
    if torch.__version__ < "2.7":  # whose FSDP2 cannot run on a CPU
        paths = [path for path in paths if "fully_shard" not in path.read_text()]
    if not hasattr(torch.optim, "Muon"):
        paths = [path for path in paths if "Muon" not in path.read_text()]
    notebooks = [nbformat.read(path, as_version=4).cells for path in paths]
    committed = list(map(plots, notebooks))
    joined = nbformat.v4.new_notebook()
    for cells in notebooks:
        joined.cells += [*cells, nbformat.v4.new_code_cell("%reset -f")]
    NotebookClient(joined, timeout=200).execute(cwd=ROOT / "notebooks")
    assert plots(joined.cells) == sum(committed) and min(committed) >= 2
