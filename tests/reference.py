"""A plain PyTorch loop that shares only the model and the rows with the trainer."""

import itertools
import math
import pkgutil

import torch
import torch.nn.functional as F

from headrace.models.weights import initial_weights, load_model
from headrace.models.zoo import resolve_spec
from headrace.pipeline.data.inputs import pin_inputs
from headrace.pipeline.data.stream import Stream, StreamSpec
from headrace.pipeline.data.tokenizers import load_tokenizer, prepare_tokenizer


def stream_of(recipe):
    tokenizer = prepare_tokenizer(recipe, load_tokenizer(recipe.data.tokenizer))
    return StreamSpec(recipe, pin_inputs(recipe, tokenizer), tokenizer)


def mean_loss(model, rows):
    tokens, trained = torch.tensor(rows.tokens).long(), torch.tensor(rows.trained)[:, 1:]
    documents = None if rows.documents is None else torch.tensor(rows.documents)[:, :-1]
    logits = model.logits(tokens[:, :-1], documents)
    return F.cross_entropy(logits[trained], tokens[:, 1:][trained])


def cosine(step, optim, steps):
    if step <= optim.warmup:
        return optim.lr * step / optim.warmup
    angle = math.pi * (step - optim.warmup) / (steps - optim.warmup)
    return optim.lr * (0.1 + 0.45 * (1 + math.cos(angle)))


class PlainMuon(torch.optim.Optimizer):
    """As its paper gives it, one projection at a time, in double precision."""

    def __init__(self, group, rows, momentum):
        super().__init__([group], {"lr": 0})
        self.rows, self.momentum = rows, momentum

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        (weight,), lr = group["params"], group["lr"]
        if weight.grad is None:
            return
        velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
        velocity.mul_(self.momentum).add_(weight.grad)
        direction = (weight.grad + self.momentum * velocity).double()
        weight.mul_(1 - lr * group["weight_decay"])
        rows = self.rows * (len(weight) if weight.ndim == 3 else 1)  # a stack of experts
        parts, directions = (t.flatten(0, -2).split(rows) for t in (weight, direction))
        for part, x in zip(parts, directions, strict=True):
            u, s, v = torch.linalg.svd(x / x.norm().clamp(min=1e-7), full_matrices=False)
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            part.sub_((u * s @ v).float(), alpha=lr * 0.2 * math.sqrt(max(part.shape)))


def plain_optimizers(model, optim, settings_of=lambda name, rule: {}):
    """`settings_of` may give a parameter a `scale` for its learning rate, and a `weight_decay`."""
    matrices = model.block_matrices() if optim.name == "muon" else {}
    optimizers = []
    for name, parameter in model.named_parameters():
        rule = "muon" if name in matrices else "adamw"
        group = {"params": [parameter], "weight_decay": optim.weight_decay * (parameter.ndim >= 2)}
        group |= settings_of(name, rule)
        if group.get("scale") == 0:
            parameter.requires_grad_(False)
        elif rule == "muon":
            optimizers.append(PlainMuon(group, list(matrices[name]), optim.momentum))
        elif optim.name in ("adamw", "muon"):
            optimizers.append(torch.optim.AdamW([group], betas=optim.betas, eps=optim.eps))
        else:
            optimizers.append(pkgutil.resolve_name(optim.name)([group], optim.lr, **optim.options))
    return optimizers


def plain_loop(recipe, settings_of=lambda name, rule: {}, other_terms=None):
    """Returns each step's figures, and the trained model.

    `other_terms` gives, from the model and the rows, more losses and more metrics by name.
    """
    stream, optim = stream_of(recipe), recipe.optim
    sizes = {"vocab_size": stream.tokenizer.vocab_size, "context": recipe.data.seq_len}
    spec = resolve_spec(recipe.model, **sizes)
    model = load_model(spec, initial_weights(spec, recipe.seed)).train()
    optimizers, steps = plain_optimizers(model, optim, settings_of), []
    for batch in itertools.islice(Stream(stream), recipe.total_steps):
        model.zero_grad()
        loss = mean_loss(model, batch.rows)
        losses, metrics = other_terms(model, batch.rows) if other_terms else ({}, {})
        (loss + sum(losses.values())).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip or math.inf)
        lr = cosine(batch.step, optim, recipe.total_steps)
        for optimizer in optimizers:
            (group,) = optimizer.param_groups
            group["lr"] = lr * group.get("scale", 1)
            optimizer.step()
        figures = {"loss": loss, "grad_norm": norm, **losses, **metrics}
        steps.append({"batch_hash": batch.hash, **{k: v.item() for k, v in figures.items()}})
    return steps, model


def assert_follows_plain_loop(run, recipe, tolerance=1e-4, **changes):
    wanted, model = plain_loop(recipe, **changes)
    found = list(run.metrics())
    assert [step["batch_hash"] for step in found] == [step["batch_hash"] for step in wanted]
    for field in wanted[0].keys() - {"batch_hash"}:
        ours, theirs = ([step[field] for step in steps] for steps in (found, wanted))
        slack = 10 if field == "grad_norm" else 1
        torch.testing.assert_close(ours, theirs, atol=slack * tolerance, rtol=0)
    return model
