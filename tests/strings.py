"""Generated texts and images, and tiny networks with random weights that can tell them apart."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

TOPICS = {
    "food": ["soup", "bread", "cheese", "salad", "pasta", "rice"],
    "sport": ["match", "race", "goal", "team", "coach", "league"],
    "travel": ["train", "hotel", "beach", "flight", "ticket", "map"],
}
COMMON = ["the", "a", "was", "is", "very", "good", "bad", "today", "we", "had", "some", "and"]
COLOURS = {"blue": (30, 60, 220), "green": (40, 200, 60), "red": (220, 40, 40)}


def texts(count, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.array(list(TOPICS))[np.arange(count) % 3]
    rows = (
        rng.permutation([*rng.choice(TOPICS[label], 3), *rng.choice(COMMON, rng.integers(2, 7))])
        for label in labels
    )
    return pd.DataFrame({"text": list(map(" ".join, rows)), "label": labels})


def picture(colour, rng):
    shape = *rng.integers(20, 60, 2), 3
    return Image.fromarray(rng.normal(COLOURS[colour], 20, shape).clip(0, 255).astype(np.uint8))


def write_images(folder, count, seed=0):
    rng, paths = np.random.default_rng(seed), []
    for number, colour in zip(range(count), list(COLOURS) * count, strict=False):
        paths.append(Path(folder, colour, f"{number}.png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        picture(colour, rng).save(paths[-1])
    return paths


def _sizes():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return sizes | {"intermediate_size": 32}


def save_bert(folder):
    import transformers

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *COMMON,
        *np.ravel(list(TOPICS.values())),
    ]
    vocabulary = {str(word): index for index, word in enumerate(words)}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=24, **_sizes())
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)


def save_sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save_bert(body := Path(f"{folder}-body"))
    layers = [modules.Transformer(str(body)), modules.Pooling(32, "max"), modules.Normalize()]
    SentenceTransformer(modules=layers, device="cpu").save(str(folder), create_model_card=False)


def save_vit(folder):
    """A classifier, whose checkpoint has no pooler."""
    import transformers

    config = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.2, **_sizes())
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)


def save_timm(folder):
    import timm

    timm.models.save_for_hf(timm.create_model("test_convnext"), folder, safe_serialization=True)
