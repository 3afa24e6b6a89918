"""The package as users get it: from a wheel or a git URL, and used outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from clusters import private_home

from raymill import recipes

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow
PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
OFFLINE = "--no-index", "--no-deps", "--no-build-isolation"


def installed(folder, source):
    """A venv with raymill from `source`. It borrows the dependencies, but not the link to the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    subprocess.run(
        [*PIP, "--python", folder / "bin/python", "install", "--ignore-installed", *OFFLINE, source], check=True
    )
    return packages


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return installed(folder / "venv", *folder.glob("*.whl"))


def run_demo(packages, recipe, folder):
    """Cut to a few steps. Ray's workers must find the installed package too."""
    bin_folder = packages.parents[2] / "bin"
    with private_home() as env:
        options = {"cwd": folder, "env": os.environ | env | {"PYTHONPATH": ""}, "capture_output": True, "text": True}
        found = subprocess.run([bin_folder / "python", "-c", "import raymill; print(raymill.__file__)"], **options)
        assert found.stdout.startswith(str(packages))
        keys = "train.max_steps=3", "data.max_val_examples=4", "scale.workers=1"
        result = subprocess.run([bin_folder / "raymill", "demo", recipe, "--output", "demo", *keys], **options)
    assert result.returncode == 0, result.stderr
    summary = json.loads((folder / "demo/run/summary.json").read_text())
    assert (summary["status"], summary["engine"]) == ("finished", "ray") and (folder / "demo/run/report.html").exists()


@pytest.mark.parametrize("recipe", recipes.BUILT_IN)
def test_each_demo_runs_from_a_wheel(recipe, from_wheel, tmp_path):
    run_demo(from_wheel, recipe, tmp_path)


def test_a_git_url_installs_what_the_wheel_has(from_wheel, tmp_path):
    def git(*words):
        subprocess.run(
            ["git", "-C", tmp_path, f"--work-tree={ROOT}", "--git-dir=copy.git", *words],
            check=True,
            capture_output=True,
        )

    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "copy.git"], check=True)
    git("add", ROOT)  # the files as they are now, committed or not
    git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "copy")
    packages = installed(tmp_path / "venv", f"git+file://{tmp_path}/copy.git")
    ours, theirs = (
        {file.relative_to(each): file.read_bytes() for file in each.glob("raymill/**/*.*") if file.suffix != ".pyc"}
        for each in (packages, from_wheel)
    )
    assert ours == theirs and Path("raymill/reporting/report.html") in ours
    run_demo(packages, "gpt", tmp_path)
