"""The endpoints that need only the vocabulary."""

from typing import Annotated

from pydantic import AliasChoices, Field

from gatefuse.llm import Model
from gatefuse.llm._messages import require_prompt_size
from gatefuse.serve._anthropic import CountQuery
from gatefuse.serve._bodies import Fields, Unsupported
from gatefuse.serve._wire import Json


class TextQuery(Fields):
    """It has the names of llama-server, and those of vLLM."""

    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: Unsupported = None


class IdsQuery(Fields):
    tokens: Annotated[list[int], Field(fail_fast=True, max_length=1 << 21)]


def tokenize(model: Model, query: TextQuery) -> Json:
    require_prompt_size([query.content])
    ids = model.tokenizer.encode(
        query.content, None if query.add_special else False, control=query.parse_special
    )
    return {"tokens": ids, "count": len(ids)}


def detokenize(model: Model, query: IdsQuery) -> Json:
    return {"content": model.tokenizer.decode(query.tokens)}


def count_tokens(model: Model, query: CountQuery) -> Json:
    generation = query.generation()
    return {"input_tokens": len(model.encode(generation.prompts[0], **generation.options))}
