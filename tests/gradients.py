"""Save the gradients of one step on four frames, shared out among however many ranks run this."""

import sys
from itertools import product

import torch

from rgbtdet.bench.inputs import random_model, scene_batches
from rgbtdet.data.batches import Targets
from rgbtdet.model.layers import BatchNorm
from rgbtdet.model.speed import Speed
from rgbtdet.train import ranks
from rgbtdet.train.step import Trainer

from helpers import CPU, small


def gradient(name, with_boxes):
    model = random_model(small(name))
    [(frames, targets)] = scene_batches(model.config, 4, 1, CPU)
    targets.counted[1::2] &= with_boxes
    trainer = Trainer(model, Speed(CPU), "paper", 9, pretrained=True)
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.eval()
    own = slice(ranks.rank(), None, ranks.count())
    trainer.step(frames.map(lambda x: x[own]), Targets(*(x[own] for x in targets)))
    return torch.cat([p.grad.flatten() for p in trainer.parameters])


if __name__ == "__main__":
    with ranks.joined("cpu"):
        gradients = [gradient(*case) for case in product(("qa2fdet", "hybrid"), (True, False))]
        if ranks.rank() == 0:
            torch.save(gradients, f"{sys.argv[1]}/{ranks.count()}.pt")
