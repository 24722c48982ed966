"""A GPT, a pretrained encoder to fine-tune, and a long run, all on the texts of `fortune`."""

from functools import cache, partial
from pathlib import Path
from random import Random

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, scaled_dot_product_attention

from benchmarks.noisy_tasks import Data, NoisyTask, windows

BYTES, CONTEXT, WIDTH, LAYERS, HEADS = 256, 64, 256, 6, 4
SHORT_CONTEXT = 8
ENCODER, TOKENS, PADDING = "sentence-transformers/all-MiniLM-L6-v2", 24, 0
TOPICS = ("computers", "definitions", "politics", "science", "songs-poems", "men-women")


def fortunes(files: list[Path]) -> list[tuple[bytes, int]]:
    """Return every text with the index of its file, in a fixed random order."""
    texts = [
        (text, index)
        for index, file in enumerate(files)
        for text in file.read_bytes().split(b"\n%\n")
        if text.strip()
    ]
    Random(0).shuffle(texts)
    return texts


def _text_files(root: Path) -> list[Path]:
    return sorted(file for file in root.iterdir() if file.is_file() and not file.suffix)


@cache
def byte_windows(root: Path, context: int, held_out: int) -> tuple[Data, Data]:
    """Cut the texts into windows, of which `held_out` come from a twentieth kept for that."""
    texts = [text for text, _ in fortunes(_text_files(root))]
    cut = len(texts) // 20
    training, kept = (b"\n%\n".join(part) for part in (texts[cut:], texts[:cut]))
    return windows(training, context, 1), windows(kept, context, len(kept) // held_out)


def next_bytes(root: Path) -> tuple[Data, Data]:
    """Return short windows, each with the one byte that follows it."""
    (inputs, targets), (held_out, truth) = byte_windows(root, SHORT_CONTEXT, 40_000)
    return (inputs, targets[:, -1]), (held_out, truth[:, -1])


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.attention_in(hidden).unflatten(-1, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class Gpt(nn.Module):
    """A byte-level decoder of 4.9 million weights."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.position_embedding = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens: Tensor) -> Tensor:
        positions = self.position_embedding(torch.arange(tokens.shape[1]))
        return self.head(self.blocks(self.embedding(tokens) + positions))


def byte_perceptron() -> nn.Module:
    reader = nn.Embedding(BYTES, 12), nn.Flatten(), nn.Linear(12 * SHORT_CONTEXT, 96), nn.ReLU()
    return nn.Sequential(*reader, nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, BYTES))


def _tokenize(texts: list[bytes]) -> Tensor:
    from transformers import AutoTokenizer  # slow to import

    return AutoTokenizer.from_pretrained(ENCODER)(
        [text.decode(errors="replace") for text in texts],
        max_length=TOKENS,
        truncation=True,
        padding=True,
        return_tensors="pt",
    ).input_ids


@cache
def topics(root: Path, held_out: int = 256) -> tuple[Data, Data]:
    """Return the beginnings of texts, labelled with the file that they come from."""
    texts, labels = zip(*fortunes([root / topic for topic in TOPICS]), strict=True)
    tokens, targets = _tokenize(list(texts)), torch.tensor(labels)
    return (tokens[held_out:], targets[held_out:]), (tokens[:held_out], targets[:held_out])


@cache
def halves(root: Path, pairs: int = 64) -> Data:
    """Return the first and the second halves of short texts on other topics."""
    files = [file for file in _text_files(root) if file.name not in TOPICS]
    texts = [words for text, _ in fortunes(files) if 20 <= len(words := text.split()) <= 32][:pairs]
    return (
        _tokenize([b" ".join(words[: len(words) // 2]) for words in texts]),
        _tokenize([b" ".join(words[len(words) // 2 :]) for words in texts]),
    )


class Lora(nn.Module):
    """Adds a low-rank product, which starts at zero, to a frozen linear layer."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.frozen(inputs) + self.up(self.down(inputs))


class TopicClassifier(nn.Module):
    """Puts a new head on a pretrained encoder, and optionally LoRA on its queries and values."""

    def __init__(self, lora_rank: int | None = None) -> None:
        from transformers import AutoModel  # slow to import

        super().__init__()
        self.encoder = AutoModel.from_pretrained(ENCODER)
        self.encoder.pooler = None
        self.head = nn.Linear(self.encoder.config.hidden_size, len(TOPICS))
        if lora_rank:
            self.encoder.requires_grad_(False)
            for attention in (layer.attention.self for layer in self.encoder.encoder.layer):
                attention.query = Lora(attention.query, lora_rank)
                attention.value = Lora(attention.value, lora_rank)
        self.train()

    def embed(self, tokens: Tensor) -> Tensor:
        mask = tokens != PADDING
        hidden = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.embed(tokens))


def matching_loss(model: TopicClassifier, root: Path) -> float:
    """Score the pretrained task: the contrastive loss of telling which halves belong together."""
    first, second = (normalize(model.embed(half)) for half in halves(root))
    return cross_entropy(20 * first @ second.T, torch.arange(len(first))).item()


_task = partial(NoisyTask, "fortunes", optimizer="AdamW")
_fine_tuning = partial(
    _task, topics, batch=8, steps=60, evaluations=4, pretrained_loss=matching_loss
)
TASKS = {
    "GPT": _task(
        partial(byte_windows, context=CONTEXT, held_out=256), Gpt, 16, 400, 1e-3, evaluations=10
    ),
    "whole fine-tuning": _fine_tuning(TopicClassifier, learning_rate=3e-4),
    "LoRA": _fine_tuning(partial(TopicClassifier, lora_rank=8), learning_rate=1e-2),
    "long run": _task(next_bytes, byte_perceptron, 64, 20_000, 3e-3),
}
