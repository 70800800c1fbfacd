"""Surveys rows of logits on a CPU, in one native call."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from model.kernels import layout
from model.kernels.machine import Machine
from model.survey import MOST_LIKELIEST, Question, Survey


def survey_natively(machine: Machine, on_device: Tensor, questions: Sequence[Question]) -> list[Survey | None]:
    logits = np.ascontiguousarray(on_device.float().numpy())
    rows, size = logits.shape
    if not all(0 <= each.row < rows and 0 < each.likeliest <= MOST_LIKELIEST for each in questions):
        raise IndexError("a question is outside what the kernels can survey")
    filled = (layout.Survey * len(questions))(*(layout.Survey(*question) for question in questions))
    machine.survey(logits.ctypes.data, size, filled)
    surveys: list[Survey | None] = []
    for each in filled:
        if not each.count:
            surveys.append(None)
            continue
        ids = np.frombuffer(each.ids, np.int32, each.count).copy()
        listed, race = logits[each.row].take(ids), (each.weight, each.most_speed)
        heavier = {each.leaders[at]: (each.heavier[2 * at], each.heavier[2 * at + 1]) for at in range(each.ranked)}
        surveys.append(Survey(ids, listed, int(ids[listed.argmax()]), each.peak, each.floor, None, *race, heavier))
    return surveys
