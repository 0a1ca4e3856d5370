"""`bisect --options` on a real server, and on workers."""

import shlex
import socket
import sys

import llama_cpp
import neuron_stacks
import pytest
import tools

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M"
WORKER = """
import sys
import logitdiff
from example import Engine

class Optioned(Engine):
    def extend(self, slot, tokens):
        is_broken = {"--fuse", "--tile=8"} <= set(sys.argv) and slot == 1
        return super().extend(slot, tokens[::-1] if is_broken else tokens)

if "--no-such-kernel" in sys.argv and "--kernels" not in sys.argv:
    sys.exit("unknown kernel")
logitdiff.serve(Optioned)
"""


def test_the_cache_is_found_among_eight_options_of_llama_server(logitdiff):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    program = tools.conda_program("llama-server", "llama.cpp=*=cpu*")
    setup = (
        f"{program} -m {llama_cpp.converted(MODEL)} --host 127.0.0.1 --port {address[10:]} -t 1"
        f" -c 2048 {{options}} & until curl -sf --noproxy '*' {address}/health;"
        " do kill -0 $! || exit; sleep 0.2; done"
    )
    options = ["-np 4", "-ub 16", "-fa on", "--no-warmup", "-ctk q4_0", "-b 64", "-kvu", "-nocb"]
    flags = ["--backend", "openai", "--url", f"http://{address}", "--model", MODEL, "--json"]
    flags += ["--dtype", "f16", "--batch", 4, "--steps", 8, "--setup", setup]
    answer = logitdiff("bisect", "--options", *options, *flags).expect(0).json
    assert answer["options"] == ["-ctk q4_0"] and len(answer["probes"]) <= 6


def test_a_pair_of_a_workers_options_is_found(logitdiff, tiny_model, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    options = ["--no-such-kernel", "--fuse", "--kernels", "--pad 4", "--tile=8", "--fast"]
    flags = ["--backend", "exec", "--command", f"{sys.executable} worker.py {{options}}", "--json"]
    flags += ["--model", tiny_model(), "--batch", 2, "--steps", 4]
    env = {"PYTHONPATH": tools.PACKAGE}
    answer = logitdiff("bisect", "--options", *options, *flags, env=env).expect(0).json
    assert answer["options"] == ["--fuse", "--tile=8"]
    for code, [command] in enumerate([answer["good_commands"], answer["bad_commands"]]):
        logitdiff(*shlex.split(command)[1:], env=env).expect(code)


def test_a_scenarios_flag_and_stack_option_are_found_together(logitdiff, tiny_model, tmp_path):
    (tmp_path / "s.toml").write_text(
        'prompts = [{ text = "The tide was going out" }]\nbatch = [2]\nsteps = 4\n[backend]\n'
        'compiler_flags = "-O2 --miscompile now --verbose"\n'
        "stack_options = { fused_qkv = true, async_mode = false }"
    )
    python, env = neuron_stacks.nxdi()
    flags = ["--python", python, "--model", tiny_model(), "--json"]
    answer = logitdiff("bisect", "s.toml", "--options", *flags, env=env).expect(0).json
    assert answer["options"] == ["--miscompile now", "stack_options.fused_qkv=true"]
