"""Surveys all of a step's rows at once, so that a few hundred numbers of each leave the GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model.survey import LEADERS, RANK_GAP, RANKED_LEADERS, Question, Survey

_GOLDEN = 0x9E3779B97F4A7C15
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def survey_on_device(on_device: Tensor, questions: Sequence[Question]) -> list[Survey | None]:
    device, count = on_device.device, max(question.likeliest for question in questions)
    logits = on_device.index_select(0, torch.tensor([each.row for each in questions], device=device)).float()
    best, ids = logits.topk(count)
    columns = [logits.logsumexp(1, keepdim=True), logits.argmax(1, keepdim=True), ids, best]
    if any(question.temperature for question in questions):
        columns += _race(logits, best[:, :1], ids, questions)
    # One copy, since each waits for the device. Every id and logit is exact in float64.
    table = torch.cat([column.double() for column in columns], 1).cpu().numpy()
    ends = np.cumsum([column.shape[1] for column in columns])[:-1]
    return [_survey(question, *np.split(row, ends)) for question, row in zip(questions, table, strict=True)]


def _race(logits: Tensor, peaks: Tensor, likeliest: Tensor, questions: Sequence[Question]) -> list[Tensor]:
    temperatures = torch.tensor([[each.temperature or 1.0] for each in questions], device=logits.device)
    weights = (logits - peaks).div_(temperatures).exp_().scatter_(1, likeliest, 0)
    speeds = weights / _least_waits(logits, [question.key for question in questions])
    fastest, leaders = speeds.topk(LEADERS + 1)
    weights.masked_fill_(speeds > fastest[:, -1:], 0)
    leading = logits.gather(1, leaders)
    columns = [leaders, leading, fastest, weights.sum(1, keepdim=True, dtype=torch.float64)]
    if any(question.ranks_leaders for question in questions):
        for logit in leading[:, :RANKED_LEADERS].split(1, 1):
            columns += [(weights * (logits > logit + gap)).sum(1, keepdim=True) for gap in (RANK_GAP, -RANK_GAP)]
    return columns


def _least_waits(logits: Tensor, keys: list[int]) -> Tensor:
    """A lower bound on each token's random number. torch has only signed 64-bit arithmetic, which wraps alike."""
    counters = torch.arange(logits.shape[1], device=logits.device) * _signed(_GOLDEN)
    bits = counters + torch.tensor([[_signed(key)] for key in keys], device=logits.device)
    for shift, factor in _MIXING:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(_signed(factor))
    return (bits.bitwise_not_() >> 33).bitwise_and_(2**31 - 1).float().mul_(2.0**-31).add_(1e-30)


def _signed(number: int) -> int:
    return number - 2**64 * (number >= 2**63)


def _survey(question: Question, *columns: np.ndarray) -> Survey | None:
    (log_total,), (favourite,), ids, logits, *race = columns
    if not np.isfinite(log_total):
        return None
    peak, floor, weight, most_speed, heavier = logits[0], logits[-1], np.inf, np.inf, {}
    if question.temperature:
        leaders, leading, speeds, (weight,), *ranks = race
        most_speed = speeds[-1]
        leaders, leading = leaders[speeds > most_speed], leading[speeds > most_speed]
        ids, logits = np.concatenate((ids, leaders)), np.concatenate((logits, leading))
        if question.ranks_leaders:
            bounds = np.concatenate(ranks).reshape(-1, 2).tolist()
            heavier = {int(leader): (least, most) for leader, (least, most) in zip(leaders, bounds, strict=False)}
    order = ids.argsort()
    facts = float(peak), float(floor), float(log_total), float(weight), float(most_speed)
    return Survey(ids[order].astype(np.int32), logits[order].astype(np.float32), int(favourite), *facts, heavier)
