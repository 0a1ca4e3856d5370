"""Runs a model's own modules eagerly, as strictly as the graphs traced from them would run."""

import pickle
from pathlib import Path

from stand_in import run_compiler

from . import ranks


def save(traced, path):
    Path(path).write_bytes(pickle.dumps((traced.tp_degree, traced.graphs)))


def load(path):
    return Traced(*pickle.loads(Path(path).read_bytes()))


def _signature(tensors):
    return tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors)


def _instantiate(instance):
    """The module, and the output that replaces each of its cache tensors."""
    instance.load_module()
    return instance.get(0)


def _preshard(module, checkpoint, prefix=""):
    if hasattr(module, "preshard_hook"):
        module.preshard_hook(checkpoint, f"{prefix}weight")
        return
    for name, child in module.named_children():
        _preshard(child, checkpoint, f"{prefix}{name}.")


class ModelBuilder:
    def __init__(self, router, tp_degree, checkpoint_loader, **_):
        self.tp_degree, self.checkpoint_loader = tp_degree, checkpoint_loader
        self.graphs, self.flags = {}, {}

    def add(self, key, model_instance, example_inputs, compiler_args, **_):
        [inputs] = example_inputs
        self.graphs[_signature(inputs)] = model_instance
        self.flags[len(inputs[0])] = compiler_args

    def trace(self, initialize_model_weights):
        assert not initialize_model_weights
        for batch, flags in self.flags.items():
            run_compiler(batch, flags)
        return Traced(self.tp_degree, self.graphs)

    def shard_checkpoint(self):
        module, caches = _instantiate(next(iter(self.graphs.values())))
        checkpoint = self.checkpoint_loader()
        _preshard(module, checkpoint)
        shards = [{} for _ in range(self.tp_degree)]
        for path, parameter in module.named_parameters():
            if parameter in caches:
                continue
            owner, _, name = path.rpartition(".")
            share = getattr(module.get_submodule(owner), "share", lambda _, whole, __: whole)
            for rank, shard in enumerate(shards):
                shard[path] = share(name, checkpoint[path], rank).to(parameter.dtype)
                assert shard[path].shape == parameter.shape, path
        return shards


class Traced:
    def __init__(self, tp_degree, graphs):
        self.tp_degree, self.graphs = tp_degree, graphs
        self.nxd_model = self
        self.loaded = {signature: [] for signature in graphs}
        ranks.group = ranks.Group(tp_degree)

    def initialize(self, shards, start_rank):
        """A rank's graphs share its weights and its cache."""
        for shard in shards:
            tensors = dict(shard)
            for signature, instance in self.graphs.items():
                module, caches = _instantiate(instance)
                for path, parameter in module.named_parameters():
                    parameter.data = tensors.setdefault(path, parameter.data)
                self.loaded[signature].append((module, caches))

    def __call__(self, *inputs):
        if _signature(inputs) not in self.loaded:
            raise ValueError(f"no graph takes {_signature(inputs)}: {list(self.loaded)}")

        def on_rank(rank):
            module, caches = self.loaded[_signature(inputs)][rank]
            outputs = module(*inputs)
            for cache, index in caches.items():
                cache.copy_(outputs[index])
            outputs = outputs[: min(caches.values())]
            return outputs[0] if len(outputs) == 1 else outputs

        return ranks.group.run(on_rank)
