"""A torch that is newer than those we have tested, or that has renamed a private name."""

import re

from commands import ROOT, run

from tpcompile.compat.versions import NEWEST_TESTED

#: What Muon and three of our patches to Dynamo need is gone, and the copying of blocks cannot be imported.
ON_A_LATER_TORCH = """
import sys, warnings
import torch, torch._dynamo, torch._inductor.compile_fx, torch.distributed.checkpoint
from torch._dynamo import guards, symbolic_convert, variables
torch.__version__ = type(torch.__version__)("2.99.0+cpu")
del torch.optim._muon._zeropower_via_newtonschulz, variables.TensorVariable.method_item
del symbolic_convert.InstructionTranslatorBase._format_value, guards.recompilation_reason_for_no_tensor_aliasing_guard
sys.modules["tpcompile.compat.blocks.patches"] = None
with warnings.catch_warnings(record=True, action="always") as caught:
    import tpcompile
    mesh = tpcompile.init_mesh()
    for _ in range(2):
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
        print(tpcompile.verify(model, mesh, (torch.randn(3, 4),)))
print(*(each.message for each in caught if "tpcompile" in str(each.message)), sep="\\n")
"""

WITHOUT_A_CORE_NAME = """
import torch
del torch._C._autograd._get_current_graph_task_keep_graph
import tpcompile
print("imported")
tpcompile.parallelize
"""


def test_newer_torch_gets_one_warning_and_trains_without_the_names_of_other_features():
    result = run("-c", ON_A_LATER_TORCH)
    assert result.stdout.count("equal the dense ones") == 2, result.stderr
    assert result.stdout.count(f"tested up to torch {NEWEST_TESTED}, and this is 2.99.0") == 1


def test_import_survives_the_loss_of_any_name_and_the_first_use_says_which():
    result = run("-c", WITHOUT_A_CORE_NAME)
    assert result.stdout == "imported\n" and "tested up to" not in result.stderr
    assert re.search(r"RuntimeError: tpcompile cannot run on torch .*_get_current_graph_task_keep_graph", result.stderr)


def test_newest_tested_torch_is_the_one_that_ci_installs():
    assert f"torch=={NEWEST_TESTED}." in (ROOT / "requirements-newest.txt").read_text()
