"""A transformers model that scores whole rows, as a reference."""

from __future__ import annotations

import inspect
import traceback
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, Callable

import numpy
import torch
import transformers

from ..engine import Capabilities, Description, Reporter, Setup, Shape
from .blocks import Blocks
from .edits import Editor
from .packing import Pack, Span, alone, packs
from .routers import Routers
from .sides import Sides

# As a share of the logits' spread. Sums in another order differ by a tenth of this.
PACKING_TOLERANCE = 1e-4
NOTHING = torch.empty(0)


class ScoringEngine:
    def __init__(self, setup: Setup, reporter: Reporter) -> None:
        self.sides, self.reporter = Sides(setup), reporter
        self.editor = Editor(self.sides)
        config = self.sides["f32"].config
        self.config = getattr(config, "text_config", None) or config
        rope = str(getattr(self.config, "rope_scaling", None))
        self.switches_rope = any(f"'{name}'" in rope for name in ("longrope", "su"))
        self.stretches_rope = "dynamic" in rope
        self.trained_length = trained_length(self.config)
        self.uses_cache = False
        self.sound_counts: set[int] | None = set()
        """The numbers of rows that were seen to score together as they do alone. None once some
        number was not, as in a model with a bug of its own."""

    def prepare(self, shape: Shape) -> None:
        pass

    def describe(self) -> Description:
        return Description()

    def capabilities(self) -> Capabilities:
        return Capabilities()

    @torch.no_grad()
    def score(self, query: dict[str, Any]) -> tuple[Any, ...]:
        """Logits, routers' choices and hidden states, then any new tokens, and any outline.

        Each holds one row after another.
        """
        dtype = query["dtype"]
        if query.get("outline") or query.get("edit"):
            return self._edited(query)
        spans: list[Span] = []
        for row in query["rows"]:
            first = spans[-1].first + spans[-1].steps if spans else 0
            steps = len(row["tokens"]) + 1 - row["prompt_length"]
            spans.append(Span(tuple(row["tokens"]), steps, first))
        if query["generate"]:
            # Converting every layer for each token would take minutes, and this text is only shown.
            dtype = self.sides.stored_dtype or dtype
            made = [self._generate(dtype, span.tokens, query["generate"]) for span in spans]
            return [NOTHING] * 3, [token for tokens in made for token in tokens]
        if query["hidden_states"]:
            return [NOTHING] * 2 + [self._hidden_states(dtype, spans[0], query["given"])], []
        return [*self._score(dtype, spans, query["routers"]), NOTHING], []

    def _edited(self, query: dict[str, Any]) -> tuple[Any, ...]:
        """Many edits make a model that cannot be built or run, which gives nothing."""
        with suppress(Exception):
            if query["outline"]:
                return [NOTHING] * 3, [], self.editor.outline()
            row, edit, start = query["rows"][0], query["edit"], query["edit_from"]
            return [self.editor.logits(query["dtype"], row, edit, start), NOTHING, NOTHING], []
        return [NOTHING] * 3, []

    def _score(self, dtype: str, spans: list[Span], has_routers: bool) -> list[torch.Tensor]:
        count = sum(span.steps for span in spans)
        logits = choices = NOTHING
        pending = self._packs(spans)
        while pending:
            pack = pending.pop()
            places, steps = pack.places()
            routers = Routers(len(pack.rows) * pack.width, self.config)
            try:
                with routers if has_routers else nullcontext():
                    own = self._logits(dtype, pack)
            except (RuntimeError, ValueError):
                if self.uses_cache:
                    raise
                # Some models work only as `generate` calls them, or keep a state between batches.
                traceback.print_exc()
                self.uses_cache, self.sound_counts = True, None
                self.sides.load_whole(dtype)
                pending = [alone(span) for it in [*pending, pack] for _, span in it.spans]
                continue
            if dtype in self.sides.converting and not own.isfinite().all():
                self.sides.load_whole(dtype)
                pending.append(pack)
                continue
            if dtype == "f32" and not self._is_sound(pack, own):
                pending += [alone(span) for _, span in pack.spans]
                continue
            if logits is NOTHING:
                logits = own.new_zeros(count, own.shape[-1])
            logits[steps] = own
            if routers.choices:
                own = torch.stack(routers.choices, 1)[places]
                if choices is NOTHING:
                    choices = torch.full((count, *own.shape[1:]), torch.inf)
                choices[steps, : own.shape[1]] = own[:, : choices.shape[1]]
        return [logits, choices]

    def _packs(self, spans: list[Span]) -> list[Pack]:
        """Past its trained length, a model may choose RoPE's frequencies by the pass's length."""
        grows, trained = self.switches_rope or self.stretches_rope, self.trained_length
        short = [span for span in spans if not grows or len(span.tokens) <= trained]
        long = [span for span in spans if grows and len(span.tokens) > trained]
        if self.sound_counts is None:
            return [alone(span) for span in short + long]
        spare = self.sides.memory.spare_bytes()

        def fits(rows: int, width: int) -> bool:
            return self._bytes(rows, width) <= spare

        past = [alone(span) for span in long] if self.stretches_rope else packs(long, fits)
        return packs(short, fits) + past

    def _bytes(self, rows: int, width: int) -> float:
        """A pass's widest moment: the scores, their masked copy and their softmax, or the MLP."""
        # Some configs raise for a count that differs between layers.
        heads = vars(self.config).get("num_attention_heads", 0)
        scores = 3 * width * (max(heads) if isinstance(heads, list) else heads)
        return 4 * rows * width * (scores + 24 * getattr(self.config, "hidden_size", 0))

    def _is_sound(self, pack: Pack, logits: torch.Tensor) -> bool:
        """Scores the pack's last row alone too, once for each number of rows."""
        if self.sound_counts is None or len(pack.spans) == 1:
            return len(pack.spans) == 1
        if len(pack.rows) not in self.sound_counts:
            span = pack.spans[-1][1]
            try:
                own = self._logits("f32", alone(span))
            except RuntimeError:
                own = torch.full_like(logits[-span.steps :], torch.nan)
            error = (own - logits[-span.steps :]).std(-1) / own.std(-1)
            if not error.max() <= PACKING_TOLERANCE:
                self.sound_counts = None
                return False
            self.sound_counts.add(len(pack.rows))
        return True

    def _logits(self, dtype: str, pack: Pack, keep: Any = None) -> torch.Tensor:
        model, places = self.sides[dtype], pack.places()[0]
        self.sides.memory.check_more(self._bytes(len(pack.rows), pack.width))
        if self.stretches_rope and pack.width > self.trained_length and not keep:
            return self._step_by_step(dtype, pack.spans[0][1])
        rows = [row + row[-1:] * (pack.width - len(row)) for row in pack.rows]
        ids, narrowed = torch.tensor(rows, device=model.device), []

        def narrow(_: Any, inputs: tuple[Any, ...]) -> Any:
            """The head sees only the steps that were asked for."""
            if len(inputs) == 1 and inputs[0].shape[:-1] == ids.shape:
                narrowed.append(True)
                return inputs[0].flatten(0, 1)[places][None]

        # Some models take their pad id for padding unless a mask says otherwise.
        takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
        mask = {"attention_mask": torch.ones_like(ids)} if takes_mask else {}
        with Blocks(model, self.reporter).observed(keep), ExitStack() as undo:
            if (head := model.get_output_embeddings()) is not None:
                undo.callback(head.register_forward_pre_hook(narrow).remove)
            logits = model(
                input_ids=ids, use_cache=self.uses_cache, return_dict=True, **mask
            ).logits
        return (logits[0] if narrowed else logits.flatten(0, 1)[places]).cpu()

    def _step_by_step(self, dtype: str, span: Span) -> torch.Tensor:
        """Dynamic scaling has other frequencies at each step, while the cache keeps its keys."""
        start, logits = len(span.tokens) + 1 - span.steps, []

        def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            logits.append(scores[0].to("cpu", copy=True))
            token = span.tokens[min(ids.shape[1], len(span.tokens) - 1)]
            return torch.nn.functional.one_hot(ids.new_tensor([token]), scores.shape[-1]).float()

        # Only a short row makes the model forget the longest that it has seen.
        self._generate(dtype, span.tokens[:1], 1)
        self._generate(dtype, span.tokens[:start], span.steps, force)
        return torch.stack(logits)

    def _generate(
        self, dtype: str, tokens: tuple[int, ...], steps: int, *processors: Callable[..., Any]
    ) -> list[int]:
        model = self.sides[dtype]
        # The model's own settings may hold penalties, or stop at end-of-text.
        model.generation_config = transformers.GenerationConfig()
        ids = torch.tensor([tokens], device=model.device)
        with Blocks(model, self.reporter).observed():
            whole = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=steps,
                logits_processor=transformers.LogitsProcessorList(processors),
            )
        return whole[0, len(tokens) :].tolist()

    def _hidden_states(self, dtype: str, span: Span, given: str | None) -> torch.Tensor:
        """The stream after each block. There, the `given` states then take its place."""
        states: list[torch.Tensor] = []
        theirs = torch.from_numpy(numpy.fromfile(given, "<f4")) if given else None

        def keep(whole: torch.Tensor) -> None:
            stream = whole[0, -span.steps :]
            states.append(stream.to("cpu", copy=True))
            if theirs is not None:
                stream.copy_(theirs.view(span.steps, -1, stream.shape[-1])[:, len(states) - 1])

        self._logits(dtype, alone(span), keep)
        return torch.stack(states, dim=1) if states else NOTHING


def trained_length(config: Any) -> int:
    key, rope = "original_max_position_embeddings", getattr(config, "rope_scaling", None) or {}
    longest = getattr(config, "max_position_embeddings", 0)
    return (
        longest if "dynamic" in str(rope) else getattr(config, key, None) or rope.get(key, longest)
    )
