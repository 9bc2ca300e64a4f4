import foolbox
import pytest
import torch
from torch import nn

from fpbetter import Images, Threat, named_attack, outcomes, perturb
from fpbetter.attacks import ATTACKS
from fpbetter.runtime import evaluating
from fpbetter.scoring import adversarial_images

BALL = Threat("l2", 0.15)


def linear_problem(count=300, classes=5):
    """No pixel is near the end of its range, so the distance to a boundary has a closed form."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, classes)).eval().requires_grad_(False)
    x = 0.25 + torch.rand(count, 3, 8, 8) / 2
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    logits, weight = model(x), model[1].weight
    labels = logits.argmax(1)
    lengths = (weight[None] - weight[labels][:, None]).norm(dim=2)
    distances = ((logits.amax(1, keepdim=True) - logits) / lengths).nan_to_num(torch.inf)
    return model, Images(x, labels), distances.amin(1)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("fgsm", foolbox.attacks.L2FastGradientAttack()),
        ("bim", foolbox.attacks.L2BasicIterativeAttack(rel_stepsize=0.25, steps=7)),
    ],
)
def test_attacks_give_foolboxs_images(name, reference, trained, digits):
    x, labels = 0.3 + 0.4 * digits[:64].floats(), digits.labels[:64]  # which are never clipped
    _, theirs, _ = reference(foolbox.PyTorchModel(trained, (0, 1)), x, labels, epsilons=0.25)
    ours = perturb(trained, x, labels, named_attack(name), Threat("l2", 0.25))
    assert (ours - theirs).flatten(1).norm(dim=1).median() < 1e-4


def test_pgd_is_at_least_as_strong_as_foolboxs(trained, digits):
    images, reference = digits[:256], foolbox.attacks.L2PGD(rel_stepsize=0.25, steps=20)
    model = foolbox.PyTorchModel(trained, (0, 1))
    images = images[torch.arange(1024) % 256]  # four random starts, since one is worth a point
    *_, fooled = reference(model, images.floats(), images.labels, epsilons=0.6)
    ours = outcomes(trained, images, ["pgd-20"], Threat("l2", 0.6))["pgd-20"].float().mean()
    assert -0.01 <= (~fooled).float().mean() - ours <= 0.06
    assert 0.1 < ours < 0.8


@pytest.mark.parametrize(("name", "count"), [("margin", 300), ("autoattack", 12)])
def test_strong_attacks_reach_a_linear_models_closed_form(name, count, monkeypatch):
    monkeypatch.setattr("fpbetter.autoattack.SQUARE_QUERIES", 50)
    model, images, distances = linear_problem(count)
    ball = Threat("l2", float(distances.sort().values[count // 2 - 1 :][:2].mean()))
    assert torch.equal(outcomes(model, images, [name], ball)[name], distances > ball.epsilon)


@pytest.mark.parametrize("name", [*ATTACKS, "margin", "substitute", "square-20"])
def test_every_attack_stays_in_the_ball_and_the_range(name):
    model, images, _ = linear_problem(20)
    x = images.pixels.round()
    with evaluating(model, seed=0):
        attacked = adversarial_images(model, x, model(x).argmax(1), name, BALL)
    assert 0 < (attacked - x).flatten(1).norm(dim=1).max() <= BALL.epsilon + 1e-5
    assert 0 <= attacked.min() <= attacked.max() <= 1


def test_a_step_has_its_length_however_faint_the_gradient():
    gradients = torch.randn(3, 1, 4, 4) * torch.tensor([1, 1e-28, 0]).view(3, 1, 1, 1)
    lengths = BALL.step(gradients, 2).flatten(1).norm(dim=1)
    assert lengths.tolist() == pytest.approx([0.3, 0.3, 0])


def test_random_starts_fill_the_ball_evenly():
    lengths = BALL.sample(torch.zeros(20_000, 1, 1, 2)).flatten(1).norm(dim=1)
    assert (lengths < BALL.epsilon / 2).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    "size", [(4, 4), (12, 12), (14, 14), (19, 19), (24, 32), (32, 48), (64, 48), (9, 40)]
)
def test_square_works_at_any_size(size):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(size[0] * size[1], 3)), torch.rand(8, 1, *size)
    with evaluating(model, seed=0):
        attacked = adversarial_images(model, x, model(x).argmax(1), "square-60", Threat("l2", 8))
        assert (model(attacked).argmax(1) != model(x).argmax(1)).any()
