"""Train a small detector on a COCO file, with a torchvision pipeline. Needs torch and torchvision."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import ops
from torchvision.transforms import v2

import batchwell as bw

COLOURS = {"orange": (220, 160, 60), "blue": (70, 170, 220)}
SIDE, STRIDE = 48, 4
# The detector makes a guess at each of these points, as (x, y).
POINTS = (torch.cartesian_prod(*[torch.arange(SIDE // STRIDE)] * 2).flip(1) + 0.5) * STRIDE


def write_coco(root: Path) -> None:
    """Write noisy pictures with up to two rectangles, one in each half, and `instances.json`."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for number in range(400):
        image = Image.fromarray(rng.integers(0, 120, (56, 64, 3), np.uint8))
        for half in rng.permutation(2)[: rng.integers(3)].tolist():
            left, top, width, height = rng.integers([32 * half, 0, 12, 12], [32 * half + 10, 34, 22, 22]).tolist()
            category = int(rng.integers(2))
            corners = [left, top, left + width - 1, top + height - 1]
            ImageDraw.Draw(image).rectangle(corners, list(COLOURS.values())[category])
            entry = {"id": len(annotations), "image_id": number, "category_id": category + 1}
            annotations.append(entry | {"bbox": [left, top, width, height]})
        image.save(root / f"{number}.jpg", quality=90)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": image.width, "height": image.height})
    categories = [{"id": number, "name": name} for number, name in enumerate(COLOURS, 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (root / "instances.json").write_text(json.dumps(document))


def guesses(model: nn.Module, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a box, and a score for each class, at every point of each image."""
    out = model(images).flatten(2).transpose(1, 2)
    reaches = 2 * STRIDE * nn.functional.softplus(out[..., :4])
    return torch.cat([POINTS - reaches[..., :2], POINTS + reaches[..., 2:]], dim=2), out[..., 4:]


def loss_of(guessed: torch.Tensor, scores: torch.Tensor, boxes: list, labels: list) -> torch.Tensor:
    """Have each point that lies within a box guess that box and its class, and the others no class."""
    images = torch.cat([torch.full((len(own),), place) for place, own in enumerate(boxes)])
    wanted, classes = torch.cat(boxes), torch.cat(labels)
    objects, points = ((wanted[:, None, :2] < POINTS) & (wanted[:, None, 2:] > POINTS)).all(2).nonzero(as_tuple=True)
    targets = torch.zeros_like(scores)
    targets[images[objects], points, classes[objects]] = 1
    placing = ops.generalized_box_iou_loss(guessed[images[objects], points], wanted[objects], "mean")
    return placing + 5 * nn.functional.binary_cross_entropy_with_logits(scores, targets)


def train_and_score(data: bw.Dataset) -> float:
    train_rows, val_rows = data.holdout(0.2)
    prepare = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.25] * 3)]
    # A crop can cut an object away, and then its box and its label go too.
    augment = [v2.RandomResizedCrop(SIDE, (0.6, 1.0)), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(min_size=2)]
    key, options = ("image", "boxes"), {"output": ("image", "boxes", "labels"), "to": "torch"}
    train = bw.Loader(train_rows, 16, shuffle=True, transforms={key: v2.Compose([*augment, *prepare])}, **options)
    val = bw.Loader(val_rows, 80, transforms={key: v2.Compose([v2.Resize((SIDE, SIDE)), *prepare])}, **options)

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, STRIDE, STRIDE), nn.ReLU(), nn.Conv2d(16, 24, 5, padding=2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(24, 4 + len(COLOURS), 5, padding=2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for epoch in range(8):
        for images, boxes, labels in train:
            loss = loss_of(*guesses(model, images), boxes, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    # An image counts as right if each object is found with its class, and nothing else is.
    ((images, all_boxes, all_labels),) = val
    right = 0
    for guessed, scores, boxes, labels in zip(*guesses(model, images), all_boxes, all_labels, strict=True):
        best, classes = scores.max(1)
        kept = ops.nms(guessed, best, 0.1)
        kept = kept[best[kept] > 2]
        matches = (ops.box_iou(boxes, guessed[kept]) > 0.5) & (labels[:, None] == classes[kept])
        right += len(kept) == len(boxes) and bool(matches.any(1).all())
    return right / len(images)


def main() -> None:
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as folder:
        write_coco(Path(folder))
        with bw.open(Path(folder, "instances.json")) as data:
            print(f"accuracy: {train_and_score(data):.2f}")


if __name__ == "__main__":
    main()
