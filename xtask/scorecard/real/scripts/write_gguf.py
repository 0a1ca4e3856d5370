"""Runs llama.cpp's converter on a tiny model. Usage: write_gguf.py LLAMA_CPP_SOURCE ARGUMENTS..."""

import importlib
import sys

if __name__ == "__main__":
    sys.path.insert(0, sys.argv.pop(1))
    converter = importlib.import_module("convert_hf_to_gguf")
    # The converter knows only the published tokenizer of each family.
    for model in converter.ModelBase._model_classes[converter.ModelType.TEXT].values():
        model.set_vocab = converter.TextModel._set_vocab_gpt2
        model.get_vocab_base_pre = lambda *_: "gpt-2"
    converter.main()
