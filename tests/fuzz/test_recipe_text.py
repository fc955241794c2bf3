"""A mutated recipe loads, or is refused with a DataError that names the file."""

import os
import random
import re

from batchwell import DataError, Recipe
from tests.support import DATA

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", 400))
PIECES = [
    *"[]{}:,-?&*!|>'\"#%\t\n\0",
    *["~", "no", "1e999", "-1", "9" * 400, "0.5", "[]", "{}", "[[1]]", "{a: [b]}", "<<", "*normalize", "*evaluation"],
    *["kfold", "fold", "sampler", "data", "shard", "classes", "Cast", "OneHot", "Weighted", "Resize", "RandomErasing"],
]


def test_mutated_recipes(tmp_path):
    rng, path = random.Random(int(os.environ.get("BATCHWELL_FUZZ_SEED", 0))), tmp_path / "mutated.yaml"
    tokens = re.findall(r"[\w./]+|\s+|.", (DATA / "recipes" / "imagenet64.yaml").read_text())
    words = [index for index, token in enumerate(tokens) if token[-1].isalnum()]
    refusals = []
    for _ in range(ROUNDS):
        mutated = tokens.copy()
        for _ in range(rng.randint(1, 2)):
            index = rng.choice(words if rng.random() < 0.8 else range(len(tokens)))
            mutated[index] = rng.choice(PIECES if rng.random() < 0.7 else tokens)
        path.write_text("".join(mutated))
        try:
            Recipe.load(path)
        except DataError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < ROUNDS
    assert all(message.startswith(str(path)) for message in refusals)
