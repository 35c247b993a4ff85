"""Imports run one way, and only `compat` knows torch's private side."""

import ast
import re

import networkx as nx
import pytest
from commands import ROOT, run

import tpcompile
from tpcompile.compat import inductor

#: Each may import those before it. A module is in the one with the longest name that fits.
LAYERS = [
    "compat", "distributed", "tensors", "ops",
    "passes.joint", "passes.ir", "passes.rules", "passes.planner", "passes.prepare", "passes.tokens",
    "passes.parallel", "passes.schedule", "passes.stages", "passes.memory", "passes.pipeline", "capture",
    "runtime", "runtime.setup", "runtime.in_step", "runtime.losses",
    "runtime.call", "checkpoint", "integrations.installed", "api", "inspection", "integrations", "hf", "accelerate",
    "lightning", "backend", "launcher", "__init__", "cli", "__main__",
]  # fmt: skip
#: By their names within the package. `rglob` does not follow the link to `passes`.
SOURCES = {
    ".".join(path.relative_to(base).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for base, folder in ((ROOT / "tpcompile", ROOT / "tpcompile"), (ROOT, ROOT / "passes"))
    for path in folder.rglob("*.py")
}


def _imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def _module_of(name):
    """The module of ours that an imported name comes from. Another library's name stays, unless ours has it."""
    package, *parts = name.split(".")
    if package != "tpcompile":
        return f"{name}.*" if name in SOURCES else name
    places = (parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"])
    return next(each for each in map(".".join, places) if each in SOURCES)


IMPORTS = nx.DiGraph((name, _module_of(each)) for name, tree in SOURCES.items() for each in _imported(tree))


def _layer(module):
    return LAYERS.index(max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len))


def test_no_cycles():
    assert list(nx.simple_cycles(IMPORTS)) == []


def test_every_module_imports_only_from_its_own_layer_and_those_before_it():
    assert {_layer(name) for name in SOURCES if name != "passes.__init__"} == set(range(len(LAYERS)))
    assert [(a, b) for a, b in IMPORTS.edges if b in SOURCES and _layer(b) > _layer(a)] == []


def test_tests_mirror_the_package():
    folders = {name.removesuffix(".__init__").replace(".", "/") for name in SOURCES if name.endswith(".__init__")}
    assert [folder for folder in folders if not any((ROOT / "tests" / folder).rglob("test_*.py"))] == []


def test_ops_are_defined_where_the_key_of_inductors_cache_looks():
    calls = {name: ast.walk(tree) for name, tree in SOURCES.items()}
    defining = {
        name for name in calls if any(_is_call_of(n, "custom_op") or _is_call_of(n, "define") for n in calls[name])
    }
    assert {name.partition(".")[0] for name in defining} <= set(LAYERS[:4])
    assert [folder.replace("/", ".") for folder in inductor._TRACED] == LAYERS[:5]
    assert "ops.pairs" in defining


def test_passes_know_nothing_of_transformers():
    reached = nx.descendants(IMPORTS, "passes.pipeline")
    assert "passes.rules.table" in reached
    assert not [name for name in reached if name.startswith(("transformers", "peft"))]


def _private_uses(tree):
    """Private names that a module takes from outside itself. ATen's op names are data, whatever they start with."""
    nodes, is_private = list(ast.walk(tree)), re.compile(r"_(?!_)\w+").fullmatch
    for name in _imported(tree):
        if any(map(is_private, name.split("."))) or name.startswith("unittest"):
            yield name
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "super()", "aten") and node.attr not in _defined(nodes):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield from filter(is_private, [ast.unparse(node.args[1]).strip("'")])
        elif _is_call_of(node, "replaced") and node.keywords and ast.unparse(node.args[0]) != "self":
            yield from (keyword.arg for keyword in node.keywords if is_private(keyword.arg or ""))
        elif _is_loaded_module(node):
            names = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
            yield from (name for name in names if any(map(is_private, str(name).split("."))))


def _is_call_of(node, name):
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == name


def _is_loaded_module(node):
    """Whether the expression takes a module by a name in a string."""
    is_lookup = isinstance(node, ast.Subscript | ast.Call) and ast.unparse(node).startswith(
        ("sys.modules[", "sys.modules.get(")
    )
    return is_lookup or _is_call_of(node, "import_module")


def _defined(nodes):
    return {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


def test_private_torch_stays_in_compat():
    # The last reads transformers' private names, and none of torch's.
    exempt = ("compat.", "checkpoint.huggingface")
    found = {name: set(_private_uses(tree)) for name, tree in SOURCES.items()}
    assert {"torch._dynamo.config", "_dynamo", "unittest.mock"} <= found["compat.dynamo"]
    assert {name: uses for name, uses in found.items() if uses and not name.startswith(exempt)} == {}


def _is_assigned(node):
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _patches(tree):
    """What a module changes in other modules: through `replaced`, in `sys.modules`, or by assigning to their names."""
    nodes = list(ast.walk(tree))
    imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    foreign = [node for node in imports if not (getattr(node, "module", "") or "").startswith("tpcompile")]
    roots = {(alias.asname or alias.name).partition(".")[0] for node in foreign for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.NamedExpr) and any(map(_is_loaded_module, ast.walk(node.value))):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            roots |= {name.id for target in targets for name in ast.walk(target) if _is_assigned(name)}
    for node in nodes:
        if _is_call_of(node, "replaced"):
            yield from (f"{ast.unparse(node.args[0])}.{keyword.arg or '*'}" for keyword in node.keywords)
        elif isinstance(node, ast.Call) and re.match(r"sys\.modules\.(update|setdefault|pop)$", ast.unparse(node.func)):
            yield "sys.modules"
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if re.match(r"\w*", target := ast.unparse(node))[0] in roots and not target.startswith("os.environ"):
                yield target
        elif _is_call_of(node, "setattr") and re.match(r"\w*", target := ast.unparse(node.args[0]))[0] in roots:
            yield f"{target}.*"


#: Every patch outside `compat`. Only the launcher's are to torch. The first two and `sys.argv` outlast their block.
PATCHES = {
    "__init__": {"sys.modules"},
    "integrations.installed.schedules": {"module.AcceleratedScheduler.step", "module.AcceleratorState"},
    "checkpoint.contents": {
        "model.get_prompt_embedding_to_save", "base_of(model).create", "base_of(model).can_generate",
    },
    "integrations.accelerator": {
        "accelerate.PartialState().num_processes", "accelerate.PartialState().process_index",
        "self._models", "self._optimizers", "self._custom_objects",
    },
    "integrations.embeddings": {"library.all_gather", "library.dist", "loop.distributed_evaluation"},
    "integrations.engines": {"module.VLLMGeneration", "self.accelerator", "sys.modules[_TRL].gather_object"},
    "integrations.trl_trainers": {"args.per_device_train_batch_size"},
    "launcher.taking_over": {
        "module.Trainer.__new__", "module.Trainer.__init__", "module.Accelerator.__init__", "cls.__init__",
        "module.launch_command", "module.run", "Optimizer.__init__", "nn.parallel.DistributedDataParallel.__init__",
        "fsdp.FullyShardedDataParallel.__init__", "fsdp.fully_shard", "dist.init_process_group",
    },
    "launcher.helping": {"dist.barrier", "dist.destroy_process_group"},
    "launcher.running": {"sys.argv"},
    "integrations.rollouts": {"module.*"},
    "integrations.trainer": {"Accelerator.is_main_process", "self.create", "self.current_gradient_accumulation_steps"},
}  # fmt: skip


def test_patches_outside_compat_are_the_listed_ones():
    found = {name: set(_patches(tree)) for name, tree in SOURCES.items() if not name.startswith("compat.")}
    assert {name: patches for name, patches in found.items() if patches} == PATCHES


@pytest.mark.parametrize(
    ("code", "is_private", "is_patch"),
    [
        ("with replaced(torch.optim, _single=ours): pass", True, True),
        ("libraries.replaced(torch, save=ours)", False, True),
        ("sys.modules['torch._dynamo'].reset()", True, False),
        ("import sys; sys.modules['torch.optim'].Adam = ours", False, True),
        ("if found := sys.modules.get('accelerate'): found.Accelerator.step = ours", False, True),
        ("loop = importlib.import_module('trl._loop'); setattr(loop, 'gather', ours)", True, True),
        ("sys.modules.update(torch=ours)", False, True),
        ("import torch; torch.save = ours", False, True),
        ("self.step = sys.modules.get('accelerate').step", False, False),
    ],
)
def test_these_checks_see_each_way_to_patch(code, is_private, is_patch):
    assert (any(_private_uses(ast.parse(code))), any(_patches(ast.parse(code)))) == (is_private, is_patch)


def test_node_facts_are_typed():
    """Only `ir.facts` names keys of `meta`. Dynamo's and AOTAutograd's own graphs have other keys."""
    readers = {
        name for name, tree in SOURCES.items() for node in ast.walk(tree) if getattr(node, "attr", None) == "meta"
    }
    assert {name for name in readers if not name.startswith(("compat.", "passes.joint."))} == {"passes.ir.facts"}


IMPORT_CHANGES = """
import copy, sys, types
import accelerate, torch, torch._dynamo, torch._inductor.compile_fx
import torch.distributed.checkpoint, torch.distributed.fsdp
from torch._higher_order_ops.flex_attention import flex_attention

def state():
    theirs = {name: m for name, m in sys.modules.items() if name.startswith(("torch", "accelerate"))}
    modules = [m for m in theirs.values() if type(m) is types.ModuleType]
    classes = [value for m in modules for value in vars(m).values() if issubclass(type(value), type)]
    owners = {id(owner): owner for owner in [*modules, *classes, flex_attention]}
    found = {(key, name): value for key, owner in owners.items() for name, value in vars(owner).items()}
    found |= {("sys.modules", name): m for name, m in theirs.items()}
    watched = ("_foreach_supported_types", "python_key_table", "_global_module_registration_hooks")
    found = {key: copy.copy(value) if key[1] in watched else value for key, value in found.items()}
    return {k: value for k, value in found.items() if callable(value) or k[1] in watched or k[0] == "sys.modules"}

before, config = state(), torch._dynamo.config.get_config_copy()
import tpcompile
print([key for key, value in state().items() if before.get(key, value) != value], before.keys() - state().keys())
print(config == torch._dynamo.config.get_config_copy())
tpcompile.parallelize(torch.nn.Linear(2, 2), tpcompile.init_mesh(), backend="eager")
print(sorted({key[1] for key, value in state().items() if before.get(key, value) != value}))
"""


def test_import_patches_nothing():
    result = run("-c", IMPORT_CHANGES)
    assert result.stdout.splitlines() == [
        "[] set()",
        "True",
        "['_check_save_filelike', '_foreach_supported_types', '_global_module_registration_hooks', "
        "'_process_value_according_to_param_policy', '_single_tensor_muon', 'python_key_table']",
    ], result.stderr


RELEASED = """CollectiveError FallbackError FallbackWarning LossTerms MismatchError Report VocabLayout explain export
from_pretrained full_state_dict init_mesh init_weights load load_weights local_logits no_sync parallelize register_rule
sampler save split_logits summary token_log_probs verify vocab_parallel_cross_entropy
vocab_parallel_linear_cross_entropy"""


def test_released_names_are_there():
    assert set(RELEASED.split()) <= set(tpcompile.__all__) <= set(dir(tpcompile))
