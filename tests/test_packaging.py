"""The package as users install it, away from the checkout."""

import ast
import configparser
import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from every_command import run_every_command
from run_support import ROOT, TINY

from lightning_interventions.cli.dispatch import FOLDER_COMMANDS
from lightning_interventions.experiments.common.command import COMMAND_NAMES

HOMES = {name: f"lightning_interventions/{name}" for name in ("callbacks", "conf")}
HOMES |= {name: name for name in ("lightning_interventions", "quantum_ext")}


@pytest.fixture
def project(tmp_path):
    for name in HOMES:
        shutil.copytree(ROOT / name, tmp_path / "project" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "project")
    return tmp_path / "project"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(verb, *arguments):
    run(sys.executable, "-m", "pip", verb, "--no-deps", "--no-index", "--no-build-isolation", *arguments)


@pytest.fixture(params=["wheel", "git"])
def source(request, tmp_path, project):
    if request.param == "git":
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *step)
        return f"git+{project.as_uri()}"
    pip("wheel", "--wheel-dir", tmp_path, project)
    (wheel,) = tmp_path.glob("*.whl")
    top = {name.partition("/")[0].partition("-")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert top == {"lightning_interventions", "quantum_ext"}
    return wheel


@pytest.mark.sampled(1)
def test_it_installs_whole_and_trains(tmp_path, project, source):
    site = tmp_path / "site"
    pip("install", "--target", site, source)
    assert not (site / "callbacks").exists() and not (site / "conf").exists()
    for name, home in HOMES.items():
        for file in filter(Path.is_file, (project / name).rglob("*")):
            assert (site / home / file.relative_to(project / name)).exists(), file

    (tmp_path / "callbacks.py").write_text("raise SystemExit('the user has a module of this name')")
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{tmp_path}"}
    arguments = ["train", *TINY, "epochs=1", "callbacks=static", "out=run"]
    assert "test accuracy" in run(site / "bin" / "interventions", *arguments, cwd=tmp_path, env=environment)
    source = json.loads((tmp_path / "run" / "record.json").read_text())["source"]
    assert (source["commit"], source["dirty"]) == (None, False)  # so it was the installed copy

    with (site / "lightning_interventions" / "errors.py").open("a") as file:
        file.write("# edited")
    done = subprocess.run([site / "bin" / "interventions", "panel"], capture_output=True, cwd=tmp_path, env=environment)
    assert done.returncode == 2 and b"clean, committed revision" in done.stderr


@pytest.mark.slow
def test_another_environment_runs_every_command_from_another_folder(tmp_path, source):
    venv.create(environment := tmp_path / "environment")
    (packages,) = environment.glob("lib/*/site-packages")
    # The dependencies are borrowed. A folder in a .pth file does not bring its editable installs along.
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(environment / "bin" / "python", "-m", "pip", "install", *options, source)
    (folder := tmp_path / "elsewhere").mkdir()

    printed = run_every_command(environment / "bin" / "interventions", folder)
    assert set(printed) == {*COMMAND_NAMES, *FOLDER_COMMANDS}
    assert printed["predict"].count("seven.npy") == 2 and (folder / "model.pt2").exists()
    assert {page.parent.name for page in folder.glob("*/report.html")} == {"sweep", *COMMAND_NAMES}
    source = json.loads((folder / "train" / "record.json").read_text())["source"]
    assert (source["commit"], source["dirty"]) == (None, False)  # so it was the installed copy


def test_every_imported_package_is_declared():
    def canonical(name):
        return re.sub("[-_.]", "-", name).lower()

    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    extras = [packages for extra, packages in settings["options.extras_require"].items() if extra != "dev"]
    required = "\n".join([settings["options"]["install_requires"], *extras])
    declared = {canonical(name) for name in re.findall(r"^[\w.-]+", required, re.M)}
    imported = set()
    for file in (file for name in HOMES for file in (ROOT / name).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    foreign = {name.partition(".")[0] for name in imported} - set(HOMES) - sys.stdlib_module_names
    providers = packages_distributions()
    assert "torch" in foreign
    declared.add("triton")  # torch's GPU builds bring the one version that suits them
    assert [name for name in foreign if declared.isdisjoint(map(canonical, providers.get(name, [name])))] == []
