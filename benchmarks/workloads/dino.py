"""DINO's two large and eight small views of each of imagenet's JPEGs."""

import batchwell as bw
from benchmarks.pasted import PastedTask, normalize, on_images, to_floats, torchvision_row
from benchmarks.peers import data_loader
from benchmarks.workloads import imagenet

BATCH, LOCAL_VIEWS = 64, 8


def pipelines():
    """Return the pipeline of each kind of view, by name."""
    from torchvision.transforms import InterpolationMode, v2

    def view(size, scale, blur_chance, *more_steps):
        crop = v2.RandomResizedCrop(size, scale, interpolation=InterpolationMode.BICUBIC)
        colours = [v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), v2.RandomGrayscale(0.2)]
        blur = v2.RandomApply([v2.GaussianBlur(9)], blur_chance)
        return v2.Compose([crop, v2.RandomHorizontalFlip(), *colours, blur, *more_steps, *to_floats(), normalize()])

    second = view(224, (0.4, 1), 0.1, v2.RandomSolarize(128, 0.2))
    return {"image": view(224, (0.4, 1), 1.0), "second": second, "local": view(96, (0.05, 0.4), 0.5)}


def task(root):
    views = bw.transforms.Views("image", pipelines(), repeat={"local": LOCAL_VIEWS})
    return PastedTask(bw.open(root), batch_size=BATCH, transforms=views)


def torch_peer(root, as_tensors):
    from torchvision.datasets import ImageFolder

    first, second, local = pipelines().values()
    views = [first, second, *[local] * LOCAL_VIEWS]
    dataset = ImageFolder(root, on_images(lambda image: [view(image) for view in views], as_tensors))
    return data_loader(dataset, BATCH, counted=1, shuffle=True)


ROWS = {"dino": torchvision_row(imagenet.data, task, torch_peer)}
