"""An installed binary needs nothing from the source tree. Both tests build what is committed."""

import dataclasses
import os
import shutil
import subprocess
import tarfile

import pytest
import tools

pytestmark = pytest.mark.slow


def call(*command, cwd):
    # One folder for both tests, so that dependencies are built once.
    env = {**os.environ, "CARGO_TARGET_DIR": str(tools.TOOLS / "install-build")}
    subprocess.run(command, cwd=cwd, env=env, check=True)


def from_git(source, root):
    url = source.as_uri()
    call("cargo", "install", "--locked", "--root", root, "--git", url, "logitdiff", cwd=source)


def from_crate(source, root):
    packages = tools.TOOLS / "install-build" / "package"
    shutil.rmtree(packages, ignore_errors=True)
    call("cargo", "package", "--locked", "--no-verify", "-p", "logitdiff", cwd=source)
    (crate,) = packages.glob("*.crate")
    shutil.rmtree(source)
    with tarfile.open(crate) as archive:
        archive.extractall(source, filter="data")
    call("cargo", "install", "--locked", "--root", root, "--path", crate.stem, cwd=source)


@pytest.mark.parametrize("install", [from_git, from_crate])
def test_the_main_job_runs_in_an_empty_folder(logitdiff, tiny_model, tmp_path, install):
    source, root, empty = tmp_path / "source", tmp_path / "root", tmp_path / "empty"
    call("git", "clone", "--quiet", tools.ROOT, source, cwd=tmp_path)
    # Cargo takes a git source as unchanged, and would install an earlier build of ours.
    for built in (tools.TOOLS / "install-build").glob("release/.fingerprint/logitdiff-*"):
        shutil.rmtree(built)
    install(source, root)
    shutil.rmtree(source)
    empty.mkdir()
    installed = dataclasses.replace(logitdiff, binary=root / "bin" / "logitdiff", cwd=empty)
    assert installed("run", "--backend", "sim", "--json").expect(0).json["verdict"] == "pass"
    installed("run", "--backend", "transformers", "--model", tiny_model(), "--batch", "4").expect(0)
    assert len(list(empty.glob("logitdiff-runs/*/report.json"))) == 2
