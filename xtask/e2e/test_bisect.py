"""`bisect` in environments that it builds: from wheels made here, and from PyPI."""

import json
import sys
import sysconfig

import pytest
from neuron_stacks import STAND_INS
from wheels import Index

OFFLINE = {"UV_OFFLINE": "1", "UV_PYTHON_DOWNLOADS": "never", "UV_NO_CONFIG": "1"}
PYTHON = "{}.{}".format(*sys.version_info)
FAULT = "import stand_in; stand_in.BAD_SLOTS.add(1)\n"


@pytest.fixture
def index(tmp_path):
    return Index(tmp_path / "index")


@pytest.fixture
def bisect(logitdiff, index, tmp_path):
    def search(*arguments):
        env = {**OFFLINE, "UV_CACHE_DIR": tmp_path / "uv"}
        return logitdiff("bisect", *arguments, "--index-url", index.url, "--json", env=env)

    return search


def results(answer):
    return [(probe["version"], probe["swapped"], probe["result"]) for probe in answer["probes"]]


def stand_in(name, version):
    """The files of a package's wheel. The fault comes with transformers-neuronx 0.11."""

    def read(folder, *paths):
        return {path: (STAND_INS / folder / path).read_text() for path in paths}

    kernels = read("tnx", "transformers_neuronx.py")
    kernels["transformers_neuronx.py"] += FAULT if version.startswith("0.11") else ""
    return {
        "neuronx-cc": read("sdk", "bin/neuronx-cc"),
        "torch-neuronx": read("sdk", "stand_in.py", "cached_decoder.py"),
        "transformers-neuronx": kernels,
        "optimum-neuron": read("optimum_legacy", "optimum/neuron.py"),
        # Lends each environment the real torch that these tests have.
        "torch": {"torch.pth": sysconfig.get_path("purelib")},
    }.get(name)


def test_the_release_and_the_package_are_named(bisect, index, tiny_model, tmp_path):
    search = ["tnx-94", "--good", "2.18.0", "--bad", "2.19.1", "--python", sys.executable]
    search += ["--model", tiny_model(), "--batch", "2", "--steps", "6", "--seq-len", "64"]
    plan = bisect(*search, "--dry-run").expect(0).json["versions"]
    for pin in {pin for release in plan for pin in release["environment"]["requirements"]}:
        name, version = pin.split("==")
        index.publish(name, version, stand_in(name, version))

    answer = bisect(*search, "--out", "search").expect(0).json
    assert (answer["last_good"], answer["first_bad"]) == ("2.18.2", "2.19.0")
    assert answer["package"] == {
        "name": "transformers-neuronx",
        "from": "0.10.0.360",
        "to": "0.11.351",
        "swap": "flips",
    }
    assert ("2.18.2", "neuronx-cc", "good") in results(answer)
    assert {row["slot"] for row in answer["finding"]["rows"]} == {1}
    assert "driver and runtime stay" in answer["notes"][0]

    newest = json.loads((tmp_path / "search" / answer["probes"][0]["report"]).read_text())
    assert newest["backend"]["versions"]["neuronx-cc"] == "2.14.227.0"
    assert newest["backend"]["facts"]["stack"] == "optimum-neuron"
    for probe in answer["probes"]:
        assert "Compiling" in (tmp_path / "search" / probe["log"]).read_text()


def test_two_packages_that_fail_only_together_both_stay_in_doubt(bisect, index, tmp_path):
    def release(number):
        names = ["neuronx-cc", "torch-neuronx", "transformers-neuronx", "aws-neuronx-dkms"]
        versions = [f"2.{number}", "2.1.2.1", f"0.{number}", f"2.{number}"]
        packages = [
            {"name": name, "version": version, "supported_python_versions": [PYTHON]}
            for name, version in zip(names, versions, strict=True)
        ]
        return {"neuron_version": f"9.{number}.0", "packages": packages}

    (tmp_path / "manifest.json").write_text(
        json.dumps({"neuron_releases": [*map(release, [1, 2])]})
    )
    for number in [1, 2]:
        index.publish("neuronx-cc", f"2.{number}", {"compiler.py": f"NEW = {number == 2}"})
        index.publish("transformers-neuronx", f"0.{number}", {"kernels.py": f"NEW = {number == 2}"})
    for name, version in [("torch-neuronx", "2.1.2.1"), ("torch", "2.1.2"), ("transformers", "9")]:
        index.publish(name, version)

    test = "python -c 'import compiler, kernels; exit(compiler.NEW and kernels.NEW)'"
    search = ["--good", "9.1", "--bad", "9.2", "--manifest", "manifest.json", "--test", test]
    # The index lacks the transformers that is pinned, until --with replaces the pin.
    assert {result for *_, result in results(bisect(*search).expect(4).json)} == {"skipped"}
    answer = bisect(*search, "--with", "transformers==9").expect(0).json
    assert (answer["first_bad"], answer["package"]) == ("9.2.0", None)
    assert {change["name"]: change["swap"] for change in answer["packages_in_doubt"]} == {
        "neuronx-cc": "not-alone",
        "transformers-neuronx": "not-alone",
        "aws-neuronx-dkms": "system",
    }


def test_any_package_is_searched_and_its_dependency_can_be_to_blame(bisect, index, tmp_path):
    for version in [1, 2]:
        index.publish("kernel", f"{version}.0", {"kernel.py": f"BROKEN = {version == 2}"})
    for minor in range(8):
        requires = ["unpublished" if minor == 2 else "kernel<2" if minor < 5 else "kernel"]
        index.publish("engine", f"1.{minor}", requires=requires, yanked=minor == 4)
    test = "{python} -c 'import kernel; exit(kernel.BROKEN)'"
    search = ["--package", "engine", "--good", "1.0", "--bad", "1.7", "--test", test]
    search += ["--python", sys.executable]

    plan = bisect(*search, "--dry-run").expect(0).json["versions"]
    assert [it["version"] for it in plan] == ["1.0", "1.1", "1.2", "1.3", "1.5", "1.6", "1.7"]
    answer = bisect(*search, "--out", "first").expect(0).json
    assert (answer["last_good"], answer["first_bad"]) == ("1.3", "1.5")
    assert (answer["package"]["name"], answer["package"]["to"]) == ("kernel", "2.0")

    assert list(tmp_path.glob("first/probes/*/install.log"))
    assert results(bisect(*search, "--out", "again").expect(0).json) == results(answer)
    assert not list(tmp_path.glob("again/probes/*/install.log"))


def test_a_package_that_refuses_older_company_is_swapped_the_other_way(bisect, index):
    for version in [1, 2]:
        index.publish("kernel", f"{version}.0", {"kernel.py": f"VERSION = {version}"})
        engine = f"import kernel; exit(3 if kernel.VERSION < {version} else {version - 1})"
        index.publish("engine", f"{version}.0", {"engine.py": engine}, [f"kernel=={version}"])
    search = ["--package", "engine", "--versions", "1.0,2.0", "--test", "python -m engine"]
    answer = bisect(*search, "--python", sys.executable).expect(0).json
    assert (answer["package"]["name"], answer["package"]["swap"]) == ("engine", "flips-back")
    assert results(answer)[-1] == ("2.0", "engine", "good")


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["candle", "transformers"])
def test_a_real_change_in_transformers_is_found(logitdiff, reference):
    """The worked example of docs/bisect.md."""
    config = json.dumps({"scale_attn_by_inverse_layer_idx": True})
    logitdiff("tiny-model", "model", "--family", "gpt2", "--config", config).expect(0)
    search = ["--package", "transformers", "--good", "4.40.0", "--bad", "4.46.3"]
    flags = ["--model", "model", "--dtype", "f32", "--batch", "1", "--steps", "4", "--json"]
    flags += ["--reference", reference]
    answer = logitdiff("bisect", *search, "--with", "torch==2.16.0", *flags).expect(0).json
    assert (answer["last_good"], answer["first_bad"]) == ("4.41.2", "4.42.0")
    assert answer["package"]["name"] == "transformers"
