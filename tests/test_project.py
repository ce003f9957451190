"""The package as users get it, and the rules of its layout."""

import ast
import os
import re
import shutil
import site
import subprocess
import sys
import venv

import pytest
from commands import ROOT
from harness import HAS_POOL

from superneurons._core.selection import load_core

PACKAGE = ROOT / "src/superneurons"
USERS_CALL = {"_engine", "_report", "_backends", "_tiers", "_budget", "_run"}
MAY_IMPORT = {
    "__init__": {"_budget", "_batch_finder", "_report"},
    "__main__": {"_cli"},
    "_cli": {*USERS_CALL, "__init__"},
    "_budget": USERS_CALL,
    "_run": USERS_CALL,
    "_batch_finder": USERS_CALL,
    "_engine": {
        "_core",
        "_hooks",
        "_step",
        "_variants",
        "_memory",
        "_ops",
        "_backends",
        "_tiers",
        "_report",
        "_plan",
    },
    "_core": {"_step", "_memory", "_ops", "_plan", "_backends"},
    "_hooks": {"_step", "_memory", "_ops", "_tiers"},
    "_step": {"_variants", "_memory", "_ops", "_plan", "_backends", "_tiers"},
    "_variants": {"_memory", "_ops", "_backends"},
    "_memory": {"_ops", "_backends", "_tiers", "_plan"},
    "_ops": set(),
    "_backends": {"_ops", "_tiers", "_plan"},
    "_tiers": {"_plan"},
    "_report": {"_plan"},
    "_plan": set(),
    "_base": set(),
}
"""Besides itself and `_base`."""


def test_each_folder_imports_only_what_the_layout_allows():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("superneurons"):
                target = [*node.module.split("."), node.names[0].name][1].replace("__version__", "__init__")
                assert target in {layer, "_base", *MAY_IMPORT[layer]}, f"{path.name} imports {target}"


def test_few_files_ask_what_kind_of_device_it_is():
    """Two choose the parts, two work the mover, one plans, and the twin has to know who pages."""
    traits = re.compile("runs_on_host|calls_back|must_see_uses|keeps_addresses")
    above = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if traits.search(path.read_text()))
    assert {path.as_posix() for path in above if path.parts[0] != "_backends"} == {
        *("_engine/engine.py", "_memory/memory.py", "_step/known_steps.py"),
        *("_memory/store.py", "_memory/paging/pager.py", "_core/twin/__init__.py"),
    }


def test_one_module_holds_every_private_torch_name():
    users = [
        path.name
        for path in PACKAGE.rglob("*.py")
        if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", path.read_text())
    ]
    assert users == ["torch_private.py"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the project as a git repository."""
    folder = tmp_path / "source"
    shutil.copytree(
        ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
    )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy", cwd=folder
    )
    return folder


TRAINING = """
import superneurons, torch
torch.nn.Linear(8, 8)(torch.ones(8)).tanh().sum().backward()
print(*superneurons.__path__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="assumes a POSIX layout")
@pytest.mark.parametrize("route", ["wheel", pytest.param("git, no compiler", marks=pytest.mark.full_size)])
def test_an_installed_copy_trains_and_reports(route, source, tmp_path):
    """Dependencies are borrowed from this environment, so nothing is downloaded."""
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = (tmp_path / "venv/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = tmp_path / "venv/bin/python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pip, offline = (python, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if route == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source, env=environment)
        run(*pip, "install", "--ignore-installed", *offline, *tmp_path.glob("*.whl"), env=environment)
        command = [tmp_path / "venv/bin/superneurons"]
    else:
        run(
            *pip,
            "install",
            "--ignore-installed",
            *offline,
            f"git+{source.as_uri()}",
            env=environment | {"CC": "false"},
        )
        command = [python, "-m", "superneurons"]
    shutil.rmtree(source)

    (tmp_path / "train.py").write_text(TRAINING)
    arguments = ["run", "--device=cpu", "--report=report.html", "train.py"]
    output = run(*command, *arguments, cwd=tmp_path, env=environment)
    modules = {path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")}
    installed = packages / "superneurons"
    assert output == f"{installed}\n"
    assert {path.relative_to(installed) for path in installed.rglob("*.py")} == modules
    assert sorted(os.listdir(installed / "_core/native")) == sorted(os.listdir(PACKAGE / "_core/native"))
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<polygon" in page
    assert ("native core is off" in page) == (load_core()[0].NAME != "native")
    assert ("cpu, native pool" in page) == (route == "wheel" and HAS_POOL)
    if route != "wheel":
        output = run(*command, "demo", "--steps", "1", "--device", "cpu", cwd=tmp_path, env=environment)
        assert re.search(r"superneurons .* identical", output)
        assert "offloaded" in output or "recomputed" in output


def test_each_class_name_is_used_once():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    names = [node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef)]
    assert {name for name in names if names.count(name) > 1} == set()
