"""Checks a generation against the model's limits and turns it into the engine's requests."""

import hashlib
import itertools
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from tailrace.server.messages import Ready, Request, Sampling
from tailrace.server.text import limits
from tailrace.server.text.answer import Answer, Event, Usage
from tailrace.server.text.detokenizer import Markers
from tailrace.server.text.grammar import GrammarWriter
from tailrace.server.text.infill import Infill
from tailrace.server.text.output import Echo, Output, Style
from tailrace.server.text.planning import ReplyPlan, plan_reply
from tailrace.server.text.request import ContextOverflow, Conversation, Generation, Options, RequestError
from tailrace.server.text.template import ChatTemplate
from tailrace.server.text.tokenizer import SAMPLING_DEFAULTS, Tokenizer

GREEDY_BELOW = 1e-5  # dividing logits by less could overflow


@dataclass(eq=False, slots=True)
class Job:
    """One request's sequences: for each prompt in turn, its `n` choices."""

    tokenizer: Tokenizer
    prompts: list[tuple[int, ...]]
    outputs: list[Output]
    streams: bool
    events: list[Event] = field(default_factory=list)  # not yet read; only kept if it streams
    error: RequestError | None = None

    @property
    def answers(self) -> list[Answer]:
        return [output.answer for output in self.outputs]

    @property
    def usage(self) -> Usage:
        answers = self.answers
        return Usage(
            prompt=sum(map(len, self.prompts)),
            cached=sum(answer.cached_tokens for answer in answers[:: len(answers) // len(self.prompts)]),
            output=sum(len(answer.tokens) for answer in answers),
            reasoning=sum(answer.reasoning_tokens for answer in answers),
        )


class Frontend:
    """Holds no state of any request, so threads may share it."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None, ready: Ready):
        self.tokenizer, self.template, self.ready = tokenizer, template, ready
        self._ids = itertools.count()
        self._infill = Infill.find(tokenizer)

    def prepare(self, generation: Generation, tenant: int = 0) -> Job:
        """Raises RequestError for whatever the engine could not run."""
        options = generation.options
        prompts = self._prompts(generation)
        self.check_ids(options.logit_bias, "logit_bias")
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        plan = self._plan(generation, prompts[0])
        style = Style(
            self.tokenizer,
            hidden=self.tokenizer.special - plan.markup_tokens
            if options.skip_special_tokens
            else frozenset(),
            stops=Markers(filter(None, options.stop)) if any(options.stop) else None,
            reply=plan.spec,
            continues_prompt=plan.continues_prompt and not self.ready.decoder_prompt,
            shows_reasoning=plan.shows_reasoning,
            prompt_logprobs=generation.prompt_logprobs,
            logprobs=generation.logprobs,
        )
        ends = () if options.ignore_eos else dict.fromkeys([*self.tokenizer.eos, *plan.ends])
        tops = [top for top in (generation.logprobs, generation.prompt_logprobs) if top is not None]
        writer = GrammarWriter(self.tokenizer)
        grammar = writer.write(options.structured_outputs, plan.spec, generation.constraint_field)
        common = Request(
            id=0,
            prompt=(),
            max_tokens=0,
            stop_token_ids=(*options.stop_token_ids, *(end for end in ends if end < self.ready.vocab_size)),
            token_limit=min(self.tokenizer.size, self.ready.vocab_size),
            logprobs=max(tops, default=None),
            score_prompt=generation.scores_prompt,
            grammar=grammar.source if grammar else None,
            grammar_memory=grammar.memory if grammar else 0,
            reasoning_budget=plan.budget,
            prediction=self._prediction(generation.prediction),
            cache_salt=hashlib.sha256(f"{tenant}:{options.cache_salt}".encode()).digest(),
            adapter=generation.adapter,
            tenant=tenant,
        )
        most = longest_answer(generation, prompts, common.logprobs)
        outputs: list[Output] = []
        for prompt in prompts:
            request = self._request(common, generation, prompt, most)
            echo = self._echo(prompt, generation) if generation.echo else None
            for choice in range(options.n):
                outputs.append(
                    Output(len(outputs), replace(request, id=next(self._ids), choice=choice), style, echo)
                )
        return Job(self.tokenizer, prompts, outputs, generation.stream)

    def encode(
        self, source: str | Conversation, limit: int, name: str, add_special_tokens: bool = True
    ) -> list[int]:
        """May refuse what is longer than `limit` tokens, and does if it is far longer."""
        if isinstance(source, str):
            self.tokenizer.refuse_hopeless(source, limit, name)
            return self.tokenizer.encode(source, add_special_tokens)
        if self.template is None:
            message = (
                "this model has no chat template. Use /v1/completions, or give one with --chat-template."
            )
            raise RequestError(f"{name}: {message}", name)
        return self.template.encode(source, limit, name)

    def check_ids(self, tokens: Collection[int], name: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.ready.vocab_size:
            raise RequestError(f"{name}: token ids must be from 0 to {self.ready.vocab_size - 1}.", name)

    def _plan(self, generation: Generation, prompt: Sequence[int]) -> ReplyPlan:
        if isinstance(generation.prompts, Conversation) and self.template:
            constrained = generation.options.structured_outputs is not None
            return plan_reply(generation.prompts, prompt, constrained, self.template, self.tokenizer)
        return ReplyPlan(ends=self._infill.ends if generation.suffix and self._infill else ())

    def _request(
        self, common: Request, generation: Generation, prompt: tuple[int, ...], most: int
    ) -> Request:
        options, start = generation.options, self.ready.decoder_prompt
        max_tokens = min(self._room(generation, prompt), most)
        if options.min_tokens > max_tokens:
            raise RequestError(f"min_tokens: at most {max_tokens} tokens can be generated.", "min_tokens")
        request = replace(
            common,
            prompt=prompt,
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            sampling=self._sampling(options),
        )
        if not start:
            return request
        least = min(max(self.tokenizer.min_length - len(start), 0), max_tokens)
        min_tokens = options.min_tokens if "min_tokens" in options.model_fields_set else least
        return replace(request, prompt=start, encoder_prompt=prompt, min_tokens=min_tokens)

    def _echo(self, prompt: Sequence[int], generation: Generation) -> Echo:
        """Shows the control tokens that were typed, but not the BOS that the tokenizer adds."""
        return Echo.of(
            prompt, self.tokenizer, frozenset(self.tokenizer.encode("", generation.add_special_tokens))
        )

    def _prompts(self, generation: Generation) -> list[tuple[int, ...]]:
        name, limit = generation.prompt_field, self.ready.max_model_len
        sources = [generation.prompts] if isinstance(generation.prompts, Conversation) else generation.prompts
        if not 0 < len(sources) * generation.options.n <= limits.SEQUENCES:
            raise RequestError(f"{name}: prompts times n must be from 1 to {limits.SEQUENCES}.", name)
        if self.ready.decoder_prompt and (generation.echo or generation.scores_prompt):
            name = "echo" if generation.echo else "prompt_logprobs"
            raise RequestError(f"{name}: an encoder-decoder does not continue its prompt.", name)
        prompts = []
        for source in sources:
            tokens: Sequence[int]
            if generation.suffix:
                tokens = self._encode_gap(source, generation)
            elif isinstance(source, str | Conversation):
                tokens = self.encode(source, limit, name, generation.add_special_tokens)
            else:
                tokens = source
            if not tokens and source == "" and self.tokenizer.bos is not None:
                tokens = [self.tokenizer.bos]
            if not tokens:
                raise RequestError(f"{name}: there is no token to start from.", name)
            self._room(generation, tokens)
            self.check_ids(tokens, name)
            prompts.append(tuple(tokens))
        return prompts

    def _encode_gap(self, prefix: object, generation: Generation) -> list[int]:
        if self._infill is None:
            raise RequestError("suffix: this model has no tokens for filling in the middle.", "suffix")
        if not isinstance(prefix, str) or generation.echo:
            raise RequestError("suffix: it needs a prompt that is text, and no echo.", "suffix")
        self.tokenizer.refuse_hopeless(prefix + generation.suffix, self.ready.max_model_len, "prompt")
        return self._infill.encode(prefix, generation.suffix, generation.add_special_tokens)

    def _room(self, generation: Generation, prompt: Sequence[int]) -> int:
        """How many tokens the context leaves for the answer. An encoder has a context of its own."""
        options, limit = generation.options, self.ready.max_model_len
        used = len(prompt) if len(prompt) > limit else len(self.ready.decoder_prompt or prompt)
        room = max(limit - used, 1)
        wanted = room if options.max_tokens is None else options.max_tokens
        if generation.fit_context:
            wanted = min(wanted, room)
        if used + wanted > limit:
            raise ContextOverflow(
                generation.prompt_field if used >= limit else "max_tokens", limit, used, wanted
            )
        return wanted

    def _sampling(self, options: Options) -> Sampling:
        given = {name: value for name in SAMPLING_DEFAULTS if (value := getattr(options, name)) is not None}
        sampling = Sampling(**self.tokenizer.defaults | given)
        return replace(
            sampling,
            temperature=sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0,
            top_k=sampling.top_k if 0 < sampling.top_k < self.ready.vocab_size else 0,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            penalty_window=None if options.repeat_last_n < 0 else options.repeat_last_n,
            logit_bias=tuple(options.logit_bias.items()),
            seed=random.getrandbits(63) if options.seed is None else options.seed % 2**63,
        )

    def _prediction(self, text: str) -> tuple[int, ...]:
        tokens = (
            self.encode(text, self.ready.max_model_len, "prediction", add_special_tokens=False)
            if text
            else []
        )
        self.check_ids(tokens, "prediction")
        return tuple(tokens)


def longest_answer(generation: Generation, prompts: list[tuple[int, ...]], top: int | None) -> int:
    """What the limits on a whole reply leave for each answer. A request that insists on more is refused."""
    options, prompt_tokens = generation.options, sum(map(len, prompts))
    bounds = [("max_tokens", "tokens", limits.REPLY_TOKENS, 1, generation.echo)]
    if top is not None:
        bounds.append(("logprobs", "logprobs", limits.REPORTED_LOGPROBS, top + 1, generation.scores_prompt))
    needed = 1 if options.max_tokens is None or generation.fit_context else options.max_tokens
    lengths = []
    for name, what, limit, each, repeats_prompt in bounds:
        lengths.append((limit // (options.n * each) - repeats_prompt * prompt_tokens) // len(prompts))
        if lengths[-1] < needed:
            message = (
                f"a reply holds at most {limit} {what}, over all its prompts and choices; ask for fewer."
            )
            raise RequestError(f"{name}: {message}", name)
    return min(lengths)
