"""Small vocabularies with tokens of a test's own choice."""

from whole_models import byte_level_vocabulary


def vocabulary_with(tokens):
    """`tokens` gives types by spelling. Those that are new take the places of unused ones."""
    metadata = byte_level_vocabulary()
    names, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    for token, kind in tokens.items():
        number = names.index(token) if token in names else kinds.index(5)
        names[number], kinds[number] = token, kind
    return metadata


def sentencepiece_vocabulary():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "b", "\u2581b"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[6] * 256, 1, 1, 1]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
