"""From a tag and a probability for each word to entities with their places in the text."""

import re
import statistics
from collections.abc import Sequence
from typing import Any

from ignite_lm.data.labelled import words
from ignite_lm.data.labelled.layout import Labelled
from ignite_lm.data.labelled.tags import spans


def scored(
    tags: Sequence[str], scores: Sequence[float], are_entities: bool
) -> list[tuple[tuple[str, int, int], float]]:
    """Each span in order, with the mean of its words' probabilities."""
    return [
        (span, statistics.fmean(scores[span[1] : span[2] + 1]))
        for span in sorted(spans(tags, are_entities), key=lambda span: span[1])
    ]


def _between_spaces(text: str, places: list[words.Place], tags: Sequence[str | None]) -> list[str | None]:
    """One tag for each run of text between spaces. Punctuation speaks for it only as a part of an entity."""
    found: list[tuple[bool, str | None]] = []
    for at, ((start, end), tag) in enumerate(zip(places, tags, strict=True)):
        speaks = bool(re.search(r"[^\W_]", text[start:end]) or re.match("[BIESUL]-", tag or ""))
        if not at or places[at - 1][1] < start:
            found.append((speaks, tag))
        elif speaks and not found[-1][0]:
            found[-1] = (speaks, tag)
    return [tag for _, tag in found]


def prediction(
    row: Labelled, tags: Sequence[str], scores: Sequence[float], threshold: float, are_entities: bool = True
) -> dict[str, Any]:
    """An entity below the `threshold` loses its tags. Words that came as a list are joined by spaces."""
    text = row.raw or " ".join(row.texts)
    places, kept, entities = words.located(row.texts, text), list[str | None](tags), []
    for (name, first, last), score in scored(tags, scores, are_entities):
        start, end = places[first][0], places[last][1]
        if score >= threshold:
            entities.append(
                {"type": name, "start": start, "end": end, "text": text[start:end], "score": score}
            )
        else:
            kept[first : last + 1] = [None] * (last + 1 - first)
    return {"prediction": _between_spaces(text, places, kept) if row.raw else kept, "entities": entities}


def by_word(row: Labelled, found: dict[str, Any]) -> list[dict[str, Any]]:
    """A sentence's prediction for each of its words, with an entity at the word that starts it."""
    starting = {entity["start"]: [entity] for entity in found["entities"]}
    places = words.located(row.texts, " ".join(row.texts))
    return [
        {"prediction": tag, "entities": starting.get(start, [])}
        for tag, (start, _) in zip(found["prediction"], places, strict=True)
    ]
