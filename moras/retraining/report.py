"""A report's parts on trained models."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moras.evaluation.report import evaluation_opening, evaluation_sections
from moras.nas.report import cell_section, choices_section
from moras.output.parts import Content, Opening, Picture, Section
from moras.retraining.summary import ModelSummary, describe_recovery
from moras.training.figures import training_curves


def model_content(folder: Path, member: ModelSummary, reasons: Sequence[str] = ()) -> Content:
    """Its figures are saved in `folder`, which is the model's own or its run's."""
    card, result, texts = member.card, member.evaluation, list(reasons)
    if card:
        best = "under PGD-10 on" if "pgd-10" in card.validation else "on clean"
        chosen = f"the best {best} validation images" if card.validation else "the last"
        texts.append(
            f"It has {card.parameters:,} parameters, and was trained with the method "
            f"{card.training['method']}. "
            f"Its weights are those of epoch {card.epoch} of {len(member.history)}, {chosen}."
        )
        if collapse := member.history and member.history[-1].get("collapse"):
            texts.append(f"Its {describe_recovery(collapse)}.")
    elif not result:
        last = member.history[-1]["unfit"] if member.history else None
        state = f" The last is unfit: {last}." if last else ""
        return Content(Opening("No model yet", [f"{len(member.history)} epochs are done.{state}"]))
    if card and result and result.dataset != card.settings["dataset"]:
        texts.append(f"The figures here are from {result.dataset}.")
    if not result:
        return Content(Opening(member.name, [*texts, "It has not been scored on test images yet."]))
    sections = evaluation_sections(folder, result)
    sections += choices_section(member.folder, "model", "How it was trained") if card else []
    return Content(evaluation_opening(member.name, texts, result), sections)


def training_section(folder: Path, members: Sequence[ModelSummary]) -> list[Section]:
    histories: dict[str, list[Any]] = {}
    for member in members:
        if any(epoch["validation"] for epoch in member.history):
            histories.setdefault(member.name, []).append(member.history)
    if not histories:
        return []
    caption = (
        "Validation accuracy by epoch. If it rises under FGSM and falls under PGD, "
        "the model has only learnt to resist the weak attack."
    )
    draw = partial(training_curves, histories=histories)
    return [
        Section("Training", pictures=[Picture.drawn(folder, "curves", caption, draw, wide=True)])
    ]


def retraining_content(folder: Path) -> Content:
    member = ModelSummary.read(folder, "", "")
    card, result = member.card, member.evaluation
    name = result.model if result else card.name if card else "this model"
    member = replace(member, name=name)
    content = model_content(folder, member)
    content.sections.extend(training_section(folder, [member]))
    if card and card.genes:
        space = card.blueprint.architecture.space
        content.sections.extend(cell_section(folder, name, card.genes, space))
    return content
