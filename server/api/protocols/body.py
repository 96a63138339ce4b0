"""What the requests of all generating protocols share."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AliasChoices,
    AliasGenerator,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from tailrace.server.api.protocols.reply import Framing, Reply
from tailrace.server.api.protocols.responses.store import ResponseStore
from tailrace.server.text.frontend import Frontend, Job
from tailrace.server.text.pooling import Ability
from tailrace.server.text.request import Constraint, Fields, Generation, Json, Options, RequestError

LLAMA_CPP_NAMES = {"repetition_penalty": "repeat_penalty", "n": "n_cmpl"}
# Other servers' names for the fields of `structured_outputs`.
CONSTRAINT_FIELDS = {
    "grammar": "grammar",
    "json_schema": "json",
    "guided_grammar": "grammar",
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
}


def unlimited(count: Any) -> Any:
    """llama.cpp's -1, and its -2, which means until the context is full."""
    return None if count in (-1, -2) else count


TokenLimit = Annotated[Annotated[int, Field(ge=0, lt=2**63)] | None, BeforeValidator(unlimited)]


def spellings(name: str) -> str | AliasChoices:
    return AliasChoices(name, LLAMA_CPP_NAMES[name]) if name in LLAMA_CPP_NAMES else name


def max_tokens_field(*own_names: str, default: int | None = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*own_names, "max_tokens", "n_predict"))


class OutputFormat(Fields):
    """Chat nests the schema under `json_schema`. llama.cpp's clients put one beside `json_object`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field({})
    schema_: Json | None = Field(None, alias="schema")

    def constraint(self, field: str) -> Constraint | None:
        schema = self.json_schema.get("schema", self.schema_)
        if self.type == "text":
            return None
        if self.type == "json_object" and not schema:
            return Constraint(json_object=True)
        if not isinstance(schema, dict):
            raise RequestError(f"{field}: json_schema needs a schema, which is an object.", field)
        return Constraint(json=schema)


class Thinking(Fields):
    type: str = "enabled"
    budget_tokens: TokenLimit = None

    @model_validator(mode="before")
    @classmethod
    def _read_switch(cls, given: Any) -> Any:
        return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given


class GenerationBody(Options, ABC):
    """Every protocol takes all of the sampling options, under vLLM's names and llama.cpp's."""

    model_config = ConfigDict(alias_generator=AliasGenerator(validation_alias=spellings))
    ability: ClassVar[Ability] = "generate"
    framing: ClassVar[Framing] = Framing()
    model: str | None = None
    stream: bool = False
    max_tokens: TokenLimit = max_tokens_field()
    grammar: str | None = None
    json_schema: Json | str | None = None
    guided_grammar: str | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    # Known fields that would change the answer. Each may be empty, or have the value that turns it off.
    unsupported: ClassVar[Json] = {
        "allowed_token_ids": None,
        "bad_words": None,
        "chat_template": None,
        "include_stop_str_in_output": None,
        "truncate_prompt_tokens": None,
        "use_beam_search": None,
        "dry_multiplier": None,
        "dynatemp_range": None,
        "lora": None,
        "mirostat": None,
        "n_indent": None,
        "xtc_probability": None,
        "tfs_z": 1,
        "top_n_sigma": -1,
        "typical_p": 1,
    }

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: Any) -> Any:
        for name in given.keys() & cls.unsupported.keys() if isinstance(given, dict) else ():
            if given[name] and given[name] != cls.unsupported[name]:
                raise RequestError(f"{name}: this field is not supported.", name)
        return given

    @field_validator("seed")
    @classmethod
    def _random_seed(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_pairs(cls, given: Any) -> Any:
        """llama.cpp's [token, bias] pairs, where false bans the token."""
        if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
            return {str(token): -100 if bias is False else bias for token, bias in given}
        return given

    def generating(
        self, prompts: Any, output: OutputFormat | None, output_field: str, **fields: Any
    ) -> Generation:
        """`output` is the protocol's own way to constrain the answer."""
        constraints = {
            name: Constraint.model_validate({kind: value})
            for name, kind in CONSTRAINT_FIELDS.items()
            if (value := getattr(self, name)) not in (None, "")
        }
        if self.structured_outputs:
            constraints["structured_outputs"] = self.structured_outputs
        if output and (constraint := output.constraint(output_field)):
            constraints[output_field] = constraint
        field, constraint = constraints.popitem() if constraints else (output_field, None)
        if constraints:
            raise RequestError(f"{field}: cannot be combined with {' or '.join(constraints)}.", field)
        options = self.model_copy(update={"structured_outputs": constraint})
        return Generation(options, prompts, stream=self.stream, constraint_field=field, **fields)

    def attach(self, frontend: Frontend, store: ResponseStore) -> None:
        """Comes before `generation`, for a protocol whose meaning depends on the model or on the past."""

    @abstractmethod
    def generation(self) -> Generation: ...

    @abstractmethod
    def reply(self, job: Job, model: str) -> Reply: ...
