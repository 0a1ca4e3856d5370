"""Tensor parallelism, with a thread for each core."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch


class Group:
    def __init__(self, size):
        self.barrier = threading.Barrier(size)
        self.shares = [None] * size
        self.threads = ThreadPoolExecutor(size)
        self.local = threading.local()

    def size(self):
        return len(self.shares)

    def run(self, work):
        """The first rank's result of `work(rank)`."""

        def on_rank(rank):
            self.local.rank = rank
            try:
                with torch.no_grad():
                    return work(rank)
            except threading.BrokenBarrierError:
                return None
            except Exception:
                self.barrier.abort()
                raise

        first, *_ = self.threads.map(on_rank, range(self.size()))
        return first


group = Group(1)


def exchange(tensor):
    """Every rank's `tensor`."""
    group.shares[group.local.rank] = tensor
    group.barrier.wait()
    shares = list(group.shares)
    group.barrier.wait()
    return shares


def gather(tensor, dim):
    return torch.cat(exchange(tensor), dim)
