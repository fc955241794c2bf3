"""Fine-tune a tiny Llama on packed chats under transformers' Trainer. Needs the `accelerate` extra and transformers."""

import json
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import transformers

import batchwell as bw
from batchwell import transforms as T
from batchwell.accelerate import prepare

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo", "Egypt": "Cairo"}
# The words between the generation tags are those that the model learns to say.
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }} done {% endgeneration %}{% else %}{{ turn.content }} {% endif %}{% endfor %}"
)


def write_chats(path: Path) -> None:
    """Write JSON Lines of conversations with one to three questions."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(600):
            messages = []
            for country in rng.choice(list(CAPITALS), rng.integers(1, 4)):
                messages.append({"role": "user", "content": f"capital of {country}"})
                messages.append({"role": "assistant", "content": CAPITALS[country]})
            print(json.dumps({"messages": messages}), file=file)


def tiny_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Stand in for AutoTokenizer.from_pretrained."""
    words = ["pad", "user", "assistant", "done", "capital", "of", *CAPITALS, *CAPITALS.values()]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(words)}, "pad"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return prepare(self.train_dataset)

    def get_test_dataloader(self, loader):
        return prepare(loader)


def train_and_score(folder: Path) -> float:
    tokenizer = tiny_tokenizer()

    def encode(chat: dict) -> dict:
        encoded = tokenizer.apply_chat_template(chat["messages"], return_dict=True, return_assistant_tokens_mask=True)
        ids = np.array(encoded["input_ids"])
        return {"tokens": ids, "targets": np.where(encoded["assistant_masks"], ids, -100)}

    def loader(chats: bw.Dataset, shuffle: bool) -> bw.Loader:
        rows = chats.sequences(["tokens", "targets"], 48, whole=True)
        return bw.Loader(rows, 8, shuffle, transforms=T.NextToken(labels="targets"), shard=True, to="torch")

    # Chats are divided before they are packed, and tokenised only once.
    train, held = (
        bw.open(folder / "chats.jsonl", fields=["messages"]).cache(transforms=T.PerSample(encode)).holdout(0.2)
    )
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Without its cache of keys, the model keeps the chats of a row apart by their position_ids.
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), use_cache=False, **sizes))
    settings = {"learning_rate": 1e-2, "num_train_epochs": 6, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), report_to="none", **settings)
    trainer = Trainer(model, arguments, train_dataset=loader(train, True))
    trainer.train()

    logits, labels, _ = trainer.predict(loader(held, False))
    is_right = logits.argmax(-1)[:, :-1] == labels[:, 1:]
    return is_right[labels[:, 1:] >= 0].mean()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_chats(Path(name, "chats.jsonl"))
        print(f"accuracy: {train_and_score(Path(name)):.3f}")
