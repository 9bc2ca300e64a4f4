"""A report's parts on trained models and their evaluation."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from moras import terminal
from moras.evaluation.accuracies import accuracy_rows, headline
from moras.figures import evaluation as drawings
from moras.figures import training
from moras.lineup import Member
from moras.reporting.parts import Content, Opening, Picture, Section
from moras.tables import evaluation_notes, evaluation_rows

MOST_OPEN_ROWS = 20


def of_model(folder: Path, member: Member, reasons: Sequence[str] = ()) -> Content:
    """Its figures are saved in `folder`, which is the model's own or its run's."""
    card, result, texts = member.card, member.evaluation, list(reasons)
    if card:
        chosen = "the best under PGD-10 on validation images" if card.validation else "the last"
        texts.append(
            f"It has {card.parameters:,} parameters, and was trained with "
            f"{card.training['method']}. "
            f"Its weights are those of epoch {card.epoch} of {len(member.history)}, {chosen}."
        )
    elif not result:
        last = member.history[-1]["unfit"] if member.history else None
        state = f" The last is unfit: {last}." if last else ""
        return Content(Opening("No model yet", [f"{len(member.history)} epochs are done.{state}"]))
    if card and result and result["dataset"] != card.settings["dataset"]:
        texts.append(f"The figures here are from {result['dataset']}.")
    if not result:
        return Content(Opening(member.name, [*texts, "It has not been scored on test images yet."]))
    return Content(_opening(member.name, texts, result), _evaluation(folder, member.folder, result))


def _opening(name: str, texts: list[str], result: dict[str, Any]) -> Opening:
    split = "validation" if result.get("split") == "val" else "test"
    worst = f"Worst case at ε = {terminal.in_255ths(result['epsilon'])}"
    numbers = [
        (
            label,
            terminal.percent(figure.share),
            f"95% interval {100 * figure.interval[0]:.1f} to {100 * figure.interval[1]:.1f}, "
            f"on {figure.images:,} {split} images",
        )
        for label, figure in ((worst, headline(result)), ("Clean", accuracy_rows(result)[0]))
    ]
    if result["checkpoint"] == "last":
        texts = [*texts, "The figures here are those of its last epoch."]
    is_masked = (result.get("checks") or {}).get("signs")
    return Opening(name, texts, numbers, evaluation_notes(result)[0] if is_masked else None)


def _share(value: float | None) -> str:
    return "" if value is None else terminal.percent(value)


def _evaluation(folder: Path, source: Path, result: dict[str, Any]) -> list[Section]:
    meaning = "The worst case counts an image only if it withstands every attack."
    sections = [
        Section("Under attack", [meaning, *evaluation_notes(result)], evaluation_rows(result))
    ]
    if checks := result.get("checks"):
        rows = [{"check": n, "accuracy": _share(share)} for n, share in checks["accuracy"].items()]
        text = (
            f"On the first {checks['images']} images. With sound gradients, no other attack beats "
            "PGD-20, and an unbounded one leaves nothing."
        )
        pictures = _illustrations(folder, source / result["illustration"], result)
        sections.append(Section("Checks", [text], rows, pictures))
    rows = [
        {"class": row["name"], "images": str(row["images"]), "clean": _share(row["clean"])}
        | {"worst case": _share(row["worst_case"]), "of images": str(row["worst_case_images"])}
        for row in result.get("per_class", ())
    ]
    return sections + [Section("Classes", rows=rows, folded=len(rows) > MOST_OPEN_ROWS)] * bool(
        rows
    )


def _illustrations(folder: Path, path: Path, result: dict[str, Any]) -> list[Picture]:
    checks, epsilon = result["checks"], result["epsilon"]
    draw = partial(drawings.accuracy_against_epsilon, checks=checks, epsilon=epsilon)
    caption = "Accuracy under PGD-20 as ε grows, with its 95% interval."
    caption += " Masked gradients make it too high." * bool(checks["signs"])
    pictures = [Picture.drawn(folder, "epsilon", caption, draw)]
    if not path.exists():
        return pictures
    parts, classes = load_file(path), [row["name"] for row in result["per_class"]]
    surface = partial(training.loss_landscapes, losses={"": parts["losses"].tolist()})
    examples = partial(drawings.adversarial_examples, parts=parts, classes=classes, epsilon=epsilon)
    return [
        *pictures,
        Picture.drawn(
            folder,
            "landscape",
            "The loss within ε of the images. A jagged one hints at masked gradients.",
            surface,
        ),
        Picture.drawn(
            folder,
            "examples",
            "Images with the model's answers, before and after PGD-20. Wrong answers are red.",
            examples,
            wide=True,
        ),
    ]


def training_section(folder: Path, members: Sequence[Member]) -> list[Section]:
    histories: dict[str, list[Any]] = {}
    for member in members:
        if any(epoch["validation"] for epoch in member.history):
            histories.setdefault(member.name, []).append(member.history)
    if not histories:
        return []
    caption = "In a collapse, the accuracy under FGSM would rise while that under PGD falls."
    draw = partial(training.training_curves, histories=histories)
    return [
        Section("Training", pictures=[Picture.drawn(folder, "curves", caption, draw, wide=True)])
    ]
