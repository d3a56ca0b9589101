"""Imports point one way: down from the tools to the runtime, and from each subject to what it shares with others."""

import ast
import graphlib
import importlib.util
import sys

import pytest

from fla_book.lab.files import PACKAGE

# What each layer may import, besides itself.
BELOW = {
    "runtime": set(),
    "ops": {"runtime"},
    "lab": {"runtime"},
    "integrations": {"runtime", "ops"},
    "checks": {"runtime", "ops", "lab", "integrations"},
    "tools": {"runtime", "ops", "lab", "checks"},
    "__init__": {"runtime", "ops", "integrations"},
    "__main__": {"tools"},
}
# What each subject of `ops` may import, besides itself.
SUBJECTS = {
    "common": set(),
    "sequences": {"common"},
    "recurrences": {"common"},
    "layers": {"common"},
    "losses": {"common"},
    "rwkv7": {"common", "sequences", "recurrences", "layers", "losses"},
}
# The folders of `ops.recurrences` that each hold one rule. The rest of it is shared.
RULES = {"linear", "delta", "dplr"}
LONGEST_CHAIN = 12
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """The modules that its import statements name, those inside functions included."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (inner if (inner := f"{source}.{alias.name}") in FILES else source for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return {module: set(imported_by(module)) for module in FILES}


def layer_of(module):
    return FILES[module].relative_to(PACKAGE).parts[0].removesuffix(".py")


def within_package(imports):
    return [(module, used) for module in imports for used in imports[module] & FILES.keys()]


def test_a_layer_imports_only_those_below_it(imports):
    assert set(map(layer_of, FILES)) == BELOW.keys()
    allowed = {module: {layer_of(module), *BELOW[layer_of(module)]} for module in FILES}
    assert [(module, used) for module, used in within_package(imports) if layer_of(used) not in allowed[module]] == []


@pytest.fixture(scope="module")
def within_ops(imports):
    """For each module of a subject, those that it imports. The names are like "common.memory"."""
    names = {module: module.removeprefix("fla_book.ops.") for module in FILES if module.startswith("fla_book.ops.")}
    del names["fla_book.ops._public"]
    return {name: {names[used] for used in imports[module] & names.keys()} for module, name in names.items()}


def subject_of(name):
    return name.partition(".")[0]


def rule_of(name):
    return next((rule for rule in RULES if f"{name}.".startswith(f"recurrences.{rule}.")), None)


def test_a_subject_imports_only_those_below_it(within_ops):
    assert set(map(subject_of, within_ops)) == SUBJECTS.keys()
    allowed = {name: {subject_of(name), *SUBJECTS[subject_of(name)]} for name in within_ops}
    pairs = [(name, used) for name in within_ops for used in within_ops[name]]
    assert [(name, used) for name, used in pairs if subject_of(used) not in allowed[name]] == []


def test_a_rule_imports_no_other_rule(within_ops):
    assert set(map(rule_of, within_ops)) == {None, *RULES}
    pairs = [(name, used) for name in filter(rule_of, within_ops) for used in filter(rule_of, within_ops[name])]
    assert [(name, used) for name, used in pairs if rule_of(used) != rule_of(name)] == []


def test_what_the_rules_share_imports_no_rule(within_ops):
    shared = [name for name in within_ops if subject_of(name) == "recurrences" and not rule_of(name)]
    assert shared
    assert [(name, used) for name in shared for used in within_ops[name] if rule_of(used)] == []


def test_no_chain_of_imports_in_ops_is_long(within_ops):
    chains = {}
    for name in graphlib.TopologicalSorter(within_ops).static_order():
        chains[name] = [name, *max((chains[used] for used in within_ops[name]), key=len, default=[])]
    longest = max(chains.values(), key=len)
    assert 1 < len(longest) <= LONGEST_CHAIN, " imports ".join(longest)


def test_no_imports_form_a_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()


def test_the_operators_need_only_torch_triton_and_numpy(imports):
    allowed = {"fla_book", "torch", "triton", "numpy", *sys.stdlib_module_names}
    loaded = [module for module in FILES if layer_of(module) in {"__init__", "runtime", "ops"}]
    others = [(each, used) for each in loaded for used in imports[each] if used.partition(".")[0] not in allowed]
    assert others == [("fla_book.runtime.checkpoint_files", "safetensors.torch")]  # only when it reads such a file
