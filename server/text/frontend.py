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
from tailrace.server.text.grammar import reply_grammar
from tailrace.server.text.output import Echo, Output, Style
from tailrace.server.text.parser import Expectation, Stage
from tailrace.server.text.request import ContextOverflow, Conversation, Generation, Options, RequestError
from tailrace.server.text.template import ChatTemplate
from tailrace.server.text.tokenizer import SAMPLING_DEFAULTS, Tokenizer

GREEDY_BELOW = 1e-5  # dividing logits by less could overflow
PROMPT_TAIL = 16  # tokens; enough to hold a marker of reasoning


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
        markers = template.format.markers if template else ""
        self._markup = frozenset(token for text, token in tokenizer.added.items() if text in markers)

    def prepare(self, generation: Generation, tenant: int = 0) -> Job:
        """Raises RequestError for whatever the engine could not run."""
        options, source = generation.options, generation.prompts
        prompts = self._prompts(generation)
        expectation = self._expect(source, prompts[0]) if isinstance(source, Conversation) else None
        self.check_ids(options.logit_bias, "logit_bias")
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        hidden = self.tokenizer.special if options.skip_special_tokens else frozenset()
        style = Style(
            self.tokenizer,
            hidden=hidden - self._markup if expectation else hidden,
            stops=Markers(filter(None, options.stop)) if any(options.stop) else None,
            expectation=expectation,
            continues_prompt=not isinstance(source, Conversation) or source.continue_final_message,
        )
        common = Request(
            id=0,
            prompt=(),
            max_tokens=0,
            min_tokens=options.min_tokens,
            stop_token_ids=(*options.stop_token_ids, *(() if options.ignore_eos else self._eos())),
            token_limit=min(self.tokenizer.size, self.ready.vocab_size),
            logprobs=generation.logprobs,
            score_prompt=generation.echo and generation.logprobs is not None,
            grammar=reply_grammar(
                self.tokenizer, options.structured_outputs, expectation, generation.constraint_field
            ),
            prediction=self._prediction(generation.prediction),
            cache_salt=hashlib.sha256(f"{tenant}:{options.cache_salt}".encode()).digest(),
            tenant=tenant,
        )
        requests = [
            replace(
                common,
                prompt=prompt,
                max_tokens=self._room(generation, prompt),
                sampling=self._sampling(options),
            )
            for prompt in prompts
        ]
        check_logprobs(requests, options.n)
        outputs: list[Output] = []
        for request in requests:
            echo = self._echo(request.prompt, generation) if generation.echo else None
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

    def _eos(self) -> list[int]:
        return [token for token in self.tokenizer.eos if token < self.ready.vocab_size]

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
        prompts = []
        for source in sources:
            tokens: Sequence[int] = (
                self.encode(source, limit, name, generation.add_special_tokens)
                if isinstance(source, str | Conversation)
                else source
            )
            if not tokens and source == "" and self.tokenizer.bos is not None:
                tokens = [self.tokenizer.bos]
            if not tokens:
                raise RequestError(f"{name}: there is no token to start from.", name)
            self._room(generation, tokens)
            self.check_ids(tokens, name)
            prompts.append(tuple(tokens))
        return prompts

    def _room(self, generation: Generation, prompt: Sequence[int]) -> int:
        """How many tokens may follow the prompt."""
        options, limit = generation.options, self.ready.max_model_len
        room = max(limit - len(prompt), 1)
        wanted = room if options.max_tokens is None else options.max_tokens
        if generation.fit_context:
            wanted = min(wanted, room)
        if len(prompt) + wanted > limit:
            name = generation.prompt_field if len(prompt) >= limit else "max_tokens"
            raise ContextOverflow(name, limit, len(prompt), wanted)
        if options.min_tokens > wanted:
            raise RequestError(f"min_tokens: at most {wanted} tokens can be generated.", "min_tokens")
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

    def _expect(self, conversation: Conversation, prompt: Sequence[int]) -> Expectation | None:
        """None if there is nothing to parse the reply for."""
        assert self.template is not None
        form, named, choice = self.template.format, conversation.named_tool, conversation.tool_choice
        tools = {
            tool.name: tool for tool in conversation.tools if choice != "none" and named in (None, tool.name)
        }
        must_call = named is not None or choice == "required"
        if must_call and not tools:
            raise RequestError("tool_choice: it asks for a tool that is not in tools.", "tool_choice")
        if not tools and not form.thought:
            return None
        parallel = conversation.parallel_calls
        if parallel is None:  # forced to call, a model that was never trained to would repeat itself
            parallel = form.native or not must_call
        stage: Stage = "answer" if conversation.continue_final_message else "start"
        if form.thought:
            tail = self.tokenizer.decode(prompt[-PROMPT_TAIL:]).rstrip()
            if tail.endswith(form.thought[0]):
                stage = "reasoning"
            elif tail.endswith(form.thought[1]) and not form.answer_opener:
                stage = "answer"
        return Expectation(form, stage, tools, must_call, parallel and named is None)


def check_logprobs(requests: list[Request], choices: int) -> None:
    if (top := requests[0].logprobs) is None:
        return
    positions = sum(request.max_tokens + request.score_prompt * len(request.prompt) for request in requests)
    if positions * choices * (top + 1) > limits.REPORTED_LOGPROBS:
        message = f"a reply holds at most {limits.REPORTED_LOGPROBS}; ask for fewer, or lower max_tokens."
        raise RequestError(f"logprobs: {message}", "logprobs")
