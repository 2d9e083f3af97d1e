"""Appends each update to a file as a line of JSON. It knows only torch, and nothing of autofit."""

import json


def observe(path):
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    losses = []
    backward = torch.Tensor.backward

    def noting_the_loss(loss, *args, **kwargs):
        losses.append(loss.item())
        return backward(loss, *args, **kwargs)

    # After it, since Lightning runs the last backward in a closure that the step calls.
    def after_step(optimizer, args, kwargs):
        # One update can take several steps: of an optimizer that wraps another, or of one for each part of the weights.
        if not losses:
            return
        # Loops scale each micro-batch's loss before backward, so the sum is what the update descends.
        update = {"loss": sum(losses), "learning_rate": float(optimizer.param_groups[0]["lr"])}
        losses.clear()
        with open(path, "a") as file:
            print(json.dumps(update), file=file)

    torch.Tensor.backward = noting_the_loss
    register_optimizer_step_post_hook(after_step)
