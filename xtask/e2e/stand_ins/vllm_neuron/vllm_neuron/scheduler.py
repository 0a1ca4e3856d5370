"""A step is one request's prefill, or every request's decode. Prefills go first."""

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import create_request_queue
from vllm.v1.core.sched.scheduler import Scheduler


class NeuronScheduler(Scheduler):
    def schedule(self, *arguments):
        running, waiting = self.running, self.waiting
        prefilling = [r for r in running if r.num_computed_tokens < r.num_prompt_tokens]
        self.waiting = create_request_queue(self.policy)
        if not prefilling and waiting and len(running) < self.max_num_running_reqs:
            self.waiting.add_request(waiting.pop_request())
        decoding = [r for r in running if r not in prefilling] if prefilling or self.waiting else []
        self.running = [r for r in running if r not in decoding]
        scheduled = super().schedule(*arguments)
        waiting.prepend_requests(self.waiting)
        self.running, self.waiting = decoding + self.running, waiting
        return scheduled


class NeuronAsyncScheduler(NeuronScheduler, AsyncScheduler):
    pass
