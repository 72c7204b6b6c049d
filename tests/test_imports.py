import ast
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BASE_MODULES = {"core", "errors", "version"}
ALLOWED_IMPORTS = {
    "core": set(),
    "readers": set(),
    "methods": set(),
    "measure": set(),
    "models": {"methods"},
    "pipeline": {"readers", "methods", "measure", "models"},
    "evaluation": {"methods", "models", "pipeline"},
    "render": {"methods", "measure", "models", "pipeline"},
    "export": {"readers", "measure", "pipeline", "render"},
    "review": {"readers", "models", "pipeline", "export"},
    "validation": {"readers", "models", "pipeline", "evaluation", "render", "export", "review"},
    "ui": {"review", "readers", "methods", "measure", "models", "pipeline", "evaluation", "render", "export"},
    "cohort": {"readers", "models", "pipeline", "export", "review", "validation"},
    "cli": {
        "cohort",
        "review",
        "readers",
        "measure",
        "models",
        "pipeline",
        "validation",
        "render",
        "export",
        "api",
        "ui",
    },
}


# The notebook methods of Analysis and FollowUp import these when called, against the direction of the layers.
DEFERRED_IMPORTS = {
    "covidapp/pipeline/analysis.py": {"covidapp.export", "covidapp.render"},
    "covidapp/pipeline/follow_up.py": {"covidapp.export"},
}


def list_imports(directory):
    """Yield each imported name, split at its dots."""
    for path in directory.rglob("*.py"):
        deferred_modules = DEFERRED_IMPORTS.get(path.relative_to(ROOT).as_posix(), ())
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and not (node.module in deferred_modules and node.col_offset):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_package_imports_only_lower_layers(package):
    names = list(list_imports(ROOT / "covidapp" / package))
    assert {name[1] for name in names if name[0] == "covidapp"} <= {package, *BASE_MODULES, *ALLOWED_IMPORTS[package]}
    assert not {name[0] for name in names} & {"train", "torch", "tests", "benchmarks"}


def test_tests_do_not_import_benchmarks():
    assert "benchmarks" not in {name[0] for name in list_imports(ROOT / "tests")}


def test_cli_does_not_import_slow_libraries():
    code = "import sys, covidapp.cli; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"torch", "train", "gradio", "SimpleITK", "scipy", "jinja2", "pydantic"}


def test_requirements_list_every_imported_library():
    def normalize_name(name):
        return name.lower().replace("_", "-")

    declared = {
        normalize_name(re.match(r"[\w-]+", line)[0]) for line in (ROOT / "requirements.txt").read_text().split()
    }
    # A Space installs `spaces`.
    modules = {name[0] for name in list_imports(ROOT / "covidapp")} - {*sys.stdlib_module_names, "covidapp", "spaces"}
    distributions = packages_distributions()
    assert [module for module in modules if declared.isdisjoint(map(normalize_name, distributions[module]))] == []
