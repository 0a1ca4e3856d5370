"""Converts a stand-in with llama.cpp's own script, and serves it.

Usage: llama_cpp.py LLAMA_CPP_SOURCE MODEL_FOLDER llama-server [FLAG...]
"""

import importlib
import os
import sys
import tempfile
from typing import Any

source, model, *server = sys.argv[1:]
sys.path.insert(0, source)
converter: Any = importlib.import_module("convert_hf_to_gguf")
write = converter.ModelBase.write


def write_with_own_vocabulary(self: Any) -> None:
    """The script knows only published tokenizers. logitdiff sends token ids, so any will do."""
    self.set_vocab = self._set_vocab_gpt2
    self.get_vocab_base_pre = lambda tokenizer: "gpt-2"
    write(self)


converter.ModelBase.write = write_with_own_vocabulary
# The file has no name left once it is open, so nothing stays behind when the server is stopped.
with tempfile.TemporaryDirectory() as folder:
    sys.argv[1:] = [model, "--outtype", "f32", "--outfile", f"{folder}/model.gguf"]
    converter.main()
    descriptor = os.open(sys.argv[-1], os.O_RDONLY)
os.set_inheritable(descriptor, True)
os.execvp(server[0], [*server, "--model", f"/dev/fd/{descriptor}"])
