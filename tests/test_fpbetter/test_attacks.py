import copy
import sys
from functools import partial

import foolbox
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fpbetter import (
    Images,
    NonFiniteError,
    Threat,
    named_attack,
    outcomes,
    perturb,
    transfer_images,
)
from fpbetter.attacks import ATTACKS
from fpbetter.autoattack import autoattack_version
from fpbetter.margin import margin_attack
from fpbetter.runtime import seeded
from fpbetter.victim import Victim

GRADIENT_ATTACKS = [*ATTACKS, "pgd-20"]


class Affine(nn.Module):
    def __init__(self, model, scale=1.0, shift=0.0):
        super().__init__()
        self.model, self.scale, self.shift = model, scale, shift

    def forward(self, x):
        return self.model(x) * self.scale + self.shift


def linear_problem(classes, count=200):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, classes)).eval()
    x = torch.rand(count, 3, 4, 4)
    with torch.no_grad():
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
        return model, Images(x, model(x).argmax(1))


def exactly_robust(model, images, epsilon):
    """Against each rival, the worst image moves every pixel to one end of its range."""
    weight, bias = model[1].weight.detach(), model[1].bias.detach()
    x, labels = images.pixels.flatten(1)[:, None], images.labels
    lead = weight[None] - weight[labels][:, None]
    worst = (x + epsilon * lead.sign()).clamp(0, 1)
    return ((lead * worst).sum(2) + bias - bias[labels][:, None]).amax(1) <= 0


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("fgsm", foolbox.attacks.FGSM()),
        ("bim", foolbox.attacks.LinfBasicIterativeAttack(rel_stepsize=0.25, steps=7)),
        ("pgd", foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=7)),
    ],
)
def test_images_match_foolbox(trained, digits, name, reference):
    # Away from 0 and 1, where foolbox's random start is clipped in another order.
    x, labels = digits[:128].floats() * 0.8 + 0.1, digits[:128].labels
    with seeded(1, x.device):
        ours = perturb(trained, x, labels, named_attack(name), 0.1)
    with seeded(1, x.device):
        _, theirs, _ = reference(
            foolbox.PyTorchModel(trained, (0, 1), "cpu"), x, labels, epsilons=0.1
        )
    assert (ours - x).abs().mean() > 0.05
    assert torch.isclose(ours, theirs, atol=1e-5).float().mean() > 0.99


@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd-10", "pgd-50", "cw", "margin"])
def test_attacks_that_can_reach_a_corner_are_exact_on_a_two_class_linear_model(name):
    model, images = linear_problem(2)
    exact = exactly_robust(model, images, 0.02)
    assert 0.2 < exact.float().mean() < 0.8
    assert torch.equal(outcomes(model, images, [name], 0.02)[name], exact)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("name", [*GRADIENT_ATTACKS, "margin", "transfer"])
def test_no_attack_breaks_a_provably_robust_image(name, classes):
    model, images = linear_problem(classes)
    moved = transfer_images(model, images, 0.01)
    right = outcomes(model, images, [name], 0.01, transferred=moved)[name]
    assert right[exactly_robust(model, images, 0.01)].all()
    assert not right.all()


@pytest.mark.parametrize("classes", [2, 3, 4, 10])
def test_autoattack_is_exact_on_a_linear_model_with_any_number_of_classes(classes):
    model, images = linear_problem(classes, count=24)
    images = Images(images.pixels.contiguous(memory_format=torch.channels_last), images.labels)
    exact, state, tracer = (
        exactly_robust(model, images, 0.01),
        torch.get_rng_state(),
        sys.gettrace(),
    )
    assert exact.any()  # so every stage of it runs
    assert not exact.all()
    assert torch.equal(outcomes(model, images, ["autoattack"], 0.01)["autoattack"], exact)
    assert torch.equal(torch.get_rng_state(), state)
    assert sys.gettrace() is tracer
    assert (autoattack_version(classes) == "standard") == (classes > 3)


def test_the_margin_attack_is_exact_on_a_linear_model_where_pgd_is_not():
    model, images = linear_problem(5, count=400)
    results, exact = (
        outcomes(model, images, ["margin", "pgd-20"], 0.02),
        exactly_robust(model, images, 0.02),
    )
    assert torch.equal(results["margin"], exact)
    assert results["pgd-20"].sum() > exact.sum() > 0


def test_epsilon_zero_gives_the_clean_accuracy(trained, digits):
    results = outcomes(trained, digits[:64], [*GRADIENT_ATTACKS, "margin", "autoattack"], 0.0)
    assert all(torch.equal(right, results["clean"]) for right in results.values())


@given(st.sampled_from(GRADIENT_ATTACKS), st.floats(0, 0.5), st.booleans())
def test_images_stay_in_the_ball_and_in_range(name, epsilon, stop):
    model, images = linear_problem(3, count=6)
    x = torch.cat([images.pixels[:4], torch.zeros(1, 3, 4, 4), torch.ones(1, 3, 4, 4)])
    attack = Victim(model, 4).attacked if stop else partial(perturb, model)
    moved = attack(x, images.labels, named_attack(name), Threat("linf", epsilon))
    assert (moved - x).abs().max() <= epsilon + 1e-7
    assert 0 <= moved.min() <= moved.max() <= 1


def test_shifted_or_scaled_logits_buy_no_robustness(trained, digits):
    plain, shifted, scaled = (
        outcomes(model, digits[:128], GRADIENT_ATTACKS, 0.1)
        for model in (trained, Affine(trained, shift=-50), Affine(trained, scale=1000))
    )
    for name in GRADIENT_ATTACKS:
        assert plain[name].sum() < 0.9 * plain["clean"].sum()
        assert torch.equal(shifted[name], plain[name])
        assert scaled[name].sum() <= plain[name].sum() + 1


def test_an_image_that_is_wrong_at_any_iterate_is_not_robust():
    class WrongInABand(nn.Module):
        def forward(self, x):
            value = x.flatten(1).mean(1)
            rival = value - 2 + 10 * ((value > 0.54) & (value < 0.56))
            return torch.stack([torch.zeros_like(value), rival], 1)

    images = Images(torch.full((1, 1, 2, 2), 0.5), torch.zeros(1, dtype=torch.long))
    results = outcomes(WrongInABand(), images, ["fgsm", "bim"], 0.1)
    assert (results["fgsm"].item(), results["bim"].item()) == (True, False)


@pytest.mark.parametrize("name", ["fgsm", "autoattack"])
def test_non_finite_logits_are_a_failure(trained, digits, name):
    with pytest.raises(NonFiniteError):
        outcomes(Affine(trained, scale=torch.nan), digits[:8], [name], 0.1)


def test_scoring_leaves_the_model_and_the_generator_alone(trained, digits):
    model = copy.deepcopy(trained).train()
    model[1].stem.eval()
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = [module.training for module in model.modules()]
    outcomes(model, digits[:32], GRADIENT_ATTACKS, 0.1)
    transfer_images(model, digits[:32], 0.1)
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


def test_scoring_is_in_fp32_even_under_autocast(trained, digits):
    seen = set()
    with trained.register_forward_hook(lambda _m, x, out: seen.update({x[0].dtype, out.dtype})):  # noqa: SIM117
        with torch.autocast("cpu", torch.bfloat16):
            outcomes(trained, digits[:8], ["pgd"], 0.1)
    assert seen == {torch.float32}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attacks_work_where_gradients_are_off(trained, digits, mode):
    expected = outcomes(trained, digits[:32], ["pgd"], 0.1)["pgd"]
    with mode():
        assert torch.equal(outcomes(trained, digits[:32], ["pgd"], 0.1)["pgd"], expected)


def test_the_margin_attack_finds_a_rival_that_is_not_among_the_likeliest():
    def model(x):  # only the last class, which is the least likely, can catch up
        rising = 20 * (x.flatten(1).mean(1, keepdim=True) - 0.5) - 1
        return torch.cat([torch.linspace(0, -0.8, 9).expand(len(x), 9), rising], 1)

    x, labels = torch.full((100, 1, 4, 4), 0.5), torch.zeros(100, dtype=torch.long)
    attacked = margin_attack(Victim(model, 64), x, labels, Threat("linf", 0.1))
    assert (model(attacked).argmax(1) == 9).all()


def test_padded_batches_have_two_sizes_and_change_no_outcome(digits, monkeypatch):
    model, images, attacks = (
        nn.Sequential(nn.Flatten(), nn.Linear(64, 10)),
        digits[:150],
        ["bim", "margin"],
    )
    means = torch.stack([digits.floats()[digits.labels == c].mean(0).flatten() for c in range(10)])
    model[1].load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
    expected, sizes = outcomes(model, images, attacks, 0.1), set()
    assert 0 < expected["margin"].sum() < expected["clean"].sum()
    model[0].register_forward_hook(lambda _layer, _inputs, output: sizes.add(len(output)))
    monkeypatch.setattr("fpbetter.batching.ANY_SHAPE_ON", ())
    padded = outcomes(model, images, attacks, 0.1)
    assert all(torch.equal(padded[name], expected[name]) for name in expected)
    assert sizes == {16, 128}


class WrongInBf16(nn.Module):
    """In fp32, the rival wins once the pixels have risen by `needed`. In bf16 it always does."""

    def __init__(self, needed):
        super().__init__()
        self.needed = needed

    def forward(self, x):
        rival = x.flatten(1).mean(1) - 0.5 - self.needed + torch.is_autocast_enabled("cpu")
        return torch.stack([torch.zeros_like(rival), rival], 1)


@pytest.mark.parametrize("any_shape_on", [("cpu",), ()])
@pytest.mark.parametrize(("needed", "is_robust"), [(0.09, False), (0.11, True)])
def test_only_the_fp32_model_breaks_an_image(needed, is_robust, any_shape_on, monkeypatch):
    monkeypatch.setattr("fpbetter.batching.ANY_SHAPE_ON", any_shape_on)
    monkeypatch.setattr("fpbetter.scoring.attacks_in_bf16", lambda *_: True)
    images = Images(torch.full((3, 1, 2, 2), 0.5), torch.zeros(3, dtype=torch.long))
    results = outcomes(WrongInBf16(needed), images, ["bim", "pgd-20"], 0.1, precision="auto")
    assert results["bim"].tolist() == results["pgd-20"].tolist() == [is_robust] * 3


@pytest.mark.parametrize(
    ("attack", "precision", "is_foreign", "of_gradients"),
    [
        ("pgd", "auto", False, [torch.bfloat16]),
        ("margin", "auto", False, [torch.bfloat16, torch.float32]),
        ("pgd", "fp32", False, [torch.float32]),
        ("pgd", "auto", True, [torch.float32]),
        ("unbounded", "auto", False, [torch.float32]),
    ],
)
def test_which_passes_are_in_bf16(
    attack, precision, is_foreign, of_gradients, trained, digits, monkeypatch
):
    monkeypatch.setattr("fpbetter.precision.trains_in_bf16", lambda _, r, __: r.precision == "auto")
    model, seen = Affine(trained) if is_foreign else trained, {True: [], False: []}
    with trained.register_forward_hook(lambda _, x, y: seen[x[0].requires_grad].append(y.dtype)):
        outcomes(model, digits[:8], [attack], 0.02, precision=precision)
    assert list(dict.fromkeys(seen[True])) == of_gradients
    assert seen[True][-1] == of_gradients[-1]
    assert set(seen[False]) == {torch.float32}


def test_a_non_finite_gradient_is_a_failure():
    def model(x):
        return (x - x.detach()).sqrt().flatten(1)[:, :2] + torch.tensor([1.0, 0])

    x, labels = torch.rand(2, 1, 2, 2), torch.zeros(2, dtype=torch.long)
    with pytest.raises(NonFiniteError):
        Victim(model, 2).attacked(x, labels, named_attack("fgsm"), Threat("linf", 0.1))
