"""The language reference that Python ships for `help()`, in blocks of tokens."""

from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer


def load(tokenizer, length=64):
    # Some topics repeat each other, and a paragraph must not be in two splits.
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")
    )
    text = "\n".join(paragraphs)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False).input_ids)
    blocks = tokens[: len(tokens) // length * length].view(-1, length)
    samples = [{"input_ids": block, "labels": block} for block in blocks]
    return {"train": samples[:-96], "val": samples[-96:-64], "test": samples[-64:]}
