"""rcnn review: finding faulty labels, applying the user's decisions, and choosing what to label next."""

import logging
from collections import Counter
from pathlib import Path

from rcnn.cli.launch import compose, prepare_process
from rcnn.config.stored import stored_config
from rcnn.data.loading import load_dataset
from rcnn.data.reader import WHOLE_SET, ImageFolderReader
from rcnn.errors import RcnnError, refuse
from rcnn.files import csv_rows, write_json, write_text
from rcnn.outputs import Outputs
from rcnn.reports.tables import print_notes, print_table
from rcnn.review.decisions import (
    DISMISSED,
    Question,
    dismissed_in,
    is_same_question,
    read_decisions,
    still_dismissed,
    write_decisions,
)
from rcnn.review.mending import LabelFiles, mend, write_copy
from rcnn.review.page import as_json, render_page
from rcnn.review.subject import Subject
from rcnn.review.suspects import Suspect, find_suspects
from rcnn.review.unlabelled import rank_images

log = logging.getLogger(__name__)

_PRINTED = 10


def open_subject(run: Path, data: Path | None, *, trust: bool = False) -> Subject:
    folder = run.parent if run.is_file() else run
    subject = Subject(folder, stored_config(folder, compose([]), data, trust=trust))
    prepare_process(subject.config)
    return subject


def review(subject: Subject, out: Path, json: Path | None, top: int) -> None:
    """Write the page of the `top` suspects that the user has not dismissed."""
    page, outputs = out / "review.html", Outputs("review")
    outputs.check([page, json] if json else [page])
    classes, root = subject.dataset.classes, subject.reader.root
    dismissed = dismissed_in(subject.memories)

    questions: dict[Suspect, Question] = {}
    for suspect in find_suspects(subject.opinions(), classes):
        question = Question.about(suspect, classes, root)
        if len(questions) < top and not any(is_same_question(question, own) for own in dismissed):
            questions[suspect] = question

    label_files = LabelFiles(subject.reader)
    with outputs.writing(page):
        write_text(page, render_page(subject.folder, questions, subject.splits, label_files))
    if json:
        with outputs.writing(json):
            write_json(json, [as_json(own, subject.splits[own.record], label_files) for own in questions])
    rows = [[own.score, own.kind, own.subject.name, question.path] for own, question in questions.items()]
    print_table(["suspicion", "kind", "class", "image"], rows[:_PRINTED])
    log.info("%d suspects in %d images are on the page %s", len(questions), len(subject.splits), page)
    if dismissed:
        log.info("The %d suspects that you have dismissed are left out.", len(dismissed))


def apply_decisions(subject: Subject, file: Path, out: Path) -> None:
    """Write the corrected copy, and remember the dismissals both there and in the run's folder."""
    decisions = read_decisions(file)
    dismissed = still_dismissed(dismissed_in(subject.memories), decisions)
    mended = mend(subject.reader, subject.splits, subject.dataset.classes, decisions)
    write_copy(subject.reader, mended.files, out)
    for folder in (out, subject.folder):
        write_decisions(folder / DISMISSED, dismissed)

    counts = Counter(decision.decision for decision in decisions)
    print_notes(f"mend this one in your labelling tool: {reason}" for reason in mended.left)
    applied = counts["accept"] - len(mended.left)
    log.info("%d suggestions are applied, and %d suspects are dismissed.", applied, counts["dismiss"])
    log.info("The corrected copy is in %s. Train on it with data.root=%s", out, out)


def rank_unlabelled(subject: Subject, images: Path, out: Path, json: Path | None) -> None:
    table, outputs = out / "to-label.csv", Outputs("review")
    outputs.check([table, json] if json else [table])
    if not images.is_dir():
        raise RcnnError(f"--unlabelled needs a folder of images, and {images} is not a folder")
    detector = subject.run.detector.to(subject.config.trainer.device_type)
    reader, known = ImageFolderReader(images), {own for role in detector.images.values() for own in role}
    records = load_dataset(reader, [WHOLE_SET], strict=False).splits[WHOLE_SET]
    new = [record for record in records if record.digest not in known]
    if len(new) < len(records):
        print_notes([f"{len(records) - len(new)} of these images are in the run's own data, and are left out"])

    candidates = rank_images(detector, new) if new else []
    rows = [[str(path), round(score, 3)] for path, score in candidates]
    with outputs.writing(table), csv_rows(table) as write_row:
        write_row(["path", "score"])
        for row in rows:
            write_row(row)
    if json:
        with outputs.writing(json):
            write_json(json, [{"path": path, "score": score} for path, score in rows])
    print_table(["label these first", "score"], rows[:_PRINTED])
    log.info("All %d images are ranked in %s", len(rows), table)
    refuse(reader.problems, str(images))
