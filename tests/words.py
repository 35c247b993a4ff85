"""A tokenizer of made-up words, and text in them, for the libraries that start from text."""

import random

import tokenizers
import transformers
import zoo

WORDS = ["pad", "end", *(f"w{number}" for number in range(2, zoo.VOCABULARY))]


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "pad"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="end", pad_token="pad")


def dataset(columns, rows, seed=0, longest=6):
    import datasets

    draw = random.Random(seed)
    texts = [" " + " ".join(draw.choices(WORDS[3:], k=draw.randint(2, longest))) for _ in range(rows * len(columns))]
    return datasets.Dataset.from_dict({name: texts[at :: len(columns)] for at, name in enumerate(columns)})
