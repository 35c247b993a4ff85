"""Our loading and exporting against transformers' and PEFT's own, in names, dtypes and values."""

import copy
import json

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import tpcompile


def contents(folder):
    """What a folder holds: its tensors, whichever shards they are in, and its other files."""
    found = {}
    for file in sorted(each for each in folder.rglob("*") if each.is_file() and ".index." not in each.name):
        name = str(file.relative_to(folder))
        if file.suffix == ".safetensors":
            found |= {
                f"{name.partition('-0')[0].removesuffix(file.suffix)}: {k}": v for k, v in load_file(file).items()
            }
        else:
            found[name] = json.loads(file.read_bytes()) if file.suffix == ".json" else file.read_bytes()
    return found


def _is_same(ours, theirs):
    if not torch.is_tensor(theirs):
        return ours == theirs
    return (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and bool(((ours == theirs) | theirs.isnan()).all())


def assert_same(ours, theirs, what):
    assert ours.keys() == theirs.keys(), f"{what} has other names: {sorted(ours.keys() ^ theirs.keys())[:6]}"
    different = [key for key in theirs if not _is_same(ours[key], theirs[key])]
    fields = [set(map(repr, ours[k].items())) ^ set(map(repr, theirs[k].items())) for k in different if ".json" in k]
    assert not different, f"{what} differs in {different[:6]} {fields or ''}"


def saved(dense, folder, mesh):
    """Have the first rank call `save_pretrained`, and the others wait."""
    if dist.get_rank() == 0:
        dense.save_pretrained(folder)
    for name in mesh.mesh_dim_names:
        dist.barrier(mesh.get_group(name))
    return folder


def assert_same_export(mesh, dense, model, folder, **options):
    tpcompile.export(folder / "ours", model, **options)
    assert_same(contents(folder / "ours"), contents(saved(dense, folder / "theirs", mesh)), "the export")


def _state(model, tensors):
    """The tensors with the buffers that no file holds, and which keys are tied."""
    first = {each: name for name, each in model.named_parameters()}
    ties = [(name, first[each]) for name, each in model.named_parameters(remove_duplicate=False)]
    return dict(model.named_buffers()) | tensors | {"ties": ties}


def assert_same_load(mesh, kind, source, **options):
    """Return the model as transformers loads it, and as we do."""
    dense = kind.from_pretrained(source, **options)
    model = tpcompile.from_pretrained(source, mesh, model_class=kind, backend="eager", **options)
    assert_same(_state(model, tpcompile.full_state_dict(model)), _state(dense, dense.state_dict()), "from_pretrained")
    return dense, model


def compare(mesh, fresh, folder):
    """Export a model that no file has given its weights. Then load that in bf16, in both ways, and export it again."""
    assert_same_export(mesh, fresh, tpcompile.parallelize(copy.deepcopy(fresh), mesh, backend="eager"), folder / "new")
    dense, model = assert_same_load(mesh, type(fresh), source := folder / "new" / "theirs", dtype=torch.bfloat16)
    assert_same_export(mesh, dense, model, folder / "loaded")
    for parameter in model.parameters():
        parameter.detach().zero_()
    tpcompile.load_weights(model, source)
    assert_same(tpcompile.full_state_dict(model), dense.state_dict(), "load_weights")
