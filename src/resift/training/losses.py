"""The loss functions. Each maps [groups, passages] scores, positive in column 0, to one value per group.

`mask` is False for padding. A group's loss depends only on that group. The pairwise losses are functions of
d = s⁺ − s⁻, averaged over the group's negatives, and 0 for a group without negatives.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from resift.training.options import LossName

_DISTILLATION_WEIGHT = 0.1


def compute_group_losses(
    name: LossName, scores: Tensor, mask: Tensor, teacher_scores: Tensor | None = None, margin: float = 0.2
) -> Tensor:
    scores = scores.float().masked_fill(~mask, 0)
    differences = _compute_differences(scores)
    match name:
        case "infonce":  # −log of the positive's softmax probability within its group.
            return scores.masked_fill(~mask, -torch.inf).logsumexp(1) - scores[:, 0]
        case "pointwise":  # Binary cross-entropy, averaged over the group's passages.
            return _compute_masked_mean(softplus(torch.cat([-scores[:, :1], scores[:, 1:]], 1)), mask)
        case "bertlets":  # A hinge on the difference of the two softmax probabilities, which is tanh(d/2).
            return _compute_masked_mean((margin - torch.tanh(differences / 2)).relu(), mask[:, 1:])
        case "pairwise":  # −log of the positive's softmax probability within the pair.
            return _compute_masked_mean(softplus(-differences), mask[:, 1:])
        case "margin-mse":
            assert teacher_scores is not None
            return _compute_masked_mean(
                (differences - _compute_differences(teacher_scores.float())).square(), mask[:, 1:]
            )
        case "infonce-margin-mse":
            distillation = compute_group_losses("margin-mse", scores, mask, teacher_scores)
            return compute_group_losses("infonce", scores, mask) + _DISTILLATION_WEIGHT * distillation


def _compute_differences(scores: Tensor) -> Tensor:
    return scores[:, :1] - scores[:, 1:]


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)
