"""Loss functions as users write them."""

import torch
import torch.nn.functional as F


def focal(outputs, labels):
    losses = F.cross_entropy(outputs, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


def softened_in_place(outputs, labels):
    outputs /= 2
    return F.binary_cross_entropy_with_logits(outputs, labels.mul_(0.8).add_(0.1), reduction="none")


def binary_focal(outputs, labels):
    chances = outputs.sigmoid()
    right = chances * labels + (1 - chances) * (1 - labels)
    return (F.binary_cross_entropy_with_logits(outputs, labels, reduction="none") * (1 - right) ** 2).mean(1)


def huber(outputs, labels):
    return F.huber_loss(outputs, labels, reduction="none").sum(1)


def poisson(outputs, labels):
    """It raises on labels that are not whole numbers."""
    return -torch.distributions.Poisson(outputs.exp()).log_prob(labels).squeeze()
