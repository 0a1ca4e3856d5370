"""The nightly job's parts: the workflow, Slurm, and a disk that fills up."""

import json
import os
import re
import subprocess

import pytest
import slurm
import tools
import yaml

CI = tools.ROOT / "ci"


def test_the_workflow_passes_actionlint():
    subprocess.run(
        [tools.conda_program("actionlint", "actionlint"), CI / "nightly.yml"], check=True
    )


def test_a_compile_that_hangs_ends_before_the_job_is_cancelled():
    job = yaml.safe_load((CI / "nightly.yml").read_text())["jobs"]["record"]
    [step] = [step for step in job["steps"] if "logitdiff record" in step.get("run", "")]
    seconds = int(re.search(r"--compile-timeout (\d+)", step["run"])[1])
    assert seconds / 60 < step["timeout-minutes"] < job["timeout-minutes"]


def test_the_example_suite_and_known_failures_run(logitdiff, tiny_model):
    flags = [
        "--model",
        tiny_model(),
        "--batch",
        "2",
        "--known-failures",
        CI / "known-failures.toml",
    ]
    result = logitdiff("run", CI / "suite.toml", "--backend", "sim", *flags, "--json")
    assert len(result.expect(0).json["runs"]) == 3


@pytest.mark.slow
def test_a_slurm_array_job_finds_what_the_whole_suite_does(logitdiff, tiny_model, tmp_path):
    flags = [
        CI / "suite.toml",
        "--backend",
        "sim",
        "--model",
        tiny_model(),
        "--inject",
        "row-stride",
    ]
    whole = logitdiff("run", *flags, "--json").expect(1).json
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "logitdiff").symlink_to(logitdiff.binary)
    # A requeued task finds the log of its first attempt.
    (tmp_path / "night").mkdir()
    (tmp_path / "night/shard-1.log").write_text("first attempt\n")
    with slurm.cluster() as env:
        env["PATH"] = os.pathsep.join([str(tmp_path / "bin"), env["PATH"]])
        env["XDG_CACHE_HOME"] = str(tmp_path / "cache")
        command = [CI / "slurm.sh", tmp_path / "night", "4", *flags]
        assert subprocess.run(command, env=env, cwd=tmp_path, timeout=600).returncode == 1
        listing = ["squeue", "--states=all", "--name=logitdiff", "--noheader", "--format=%C"]
        assert set(subprocess.check_output(listing, env=env, text=True).split()) == {"2"}
        scenario = ["nightly", "--model", tiny_model()]
        command = [CI / "slurm-goldens.sh", tmp_path / "shared", "4", *scenario]
        subprocess.run(command, env=env, cwd=tmp_path, timeout=600, check=True)
    logitdiff("golden", "build", *scenario, "--goldens", tmp_path / "alone").expect(0)
    shared, alone = (
        {path.name: path.read_bytes() for path in (tmp_path / name / "states").iterdir()}
        for name in ("shared", "alone")
    )
    assert shared == alone and alone
    assert (tmp_path / "night/shard-1.log").read_text().startswith("first attempt\n")
    merged = json.loads((tmp_path / "night/merged/report.json").read_text())
    findings = [[run["report"]["findings"] for run in suite["runs"]] for suite in (merged, whole)]
    assert findings[0] == findings[1] and all(findings[0])


@pytest.fixture
def small_disk(tmp_path):
    """A folder, and a function that sets how many kilobytes it holds."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk], capture_output=True, text=True)
    if mount.returncode:
        raise tools.Unavailable(f"cannot mount a small disk: {mount.stderr}")
    yield disk, lambda size: subprocess.check_call(["mount", "-o", f"remount,size={size}k", disk])
    subprocess.check_call(["umount", disk])


@pytest.mark.slow
def test_a_full_disk_loses_nothing(logitdiff, tiny_model, small_disk):
    disk, resize = small_disk
    job = ["run", "--backend", "sim", "--model", tiny_model(), "--inject", "row-stride", "--json"]
    whole = logitdiff(*job).expect(1).json
    job += ["--out", disk / "run", "--goldens", disk / "goldens", "--resume", "--keep-traces"]
    kept, full = {}, 0
    for size in range(100, 20_000, 100):
        resize(size)
        result = logitdiff(*job)
        work = [*disk.glob("run/traces/*"), *disk.glob("run/stats/*"), *disk.glob("goldens/*/*")]
        now = {path: path.stat().st_mtime_ns for path in work}
        assert kept.items() <= now.items() and not any(p.name.startswith(".") for p in work)
        kept = now
        if result.code == 1:
            break
        assert "free some disk space" in result.expect(2).stderr
        full += 1
    assert full > 20 and result.expect(1).json["findings"] == whole["findings"]
    logitdiff("golden", "verify", "--goldens", disk / "goldens", "--model", tiny_model()).expect(0)
