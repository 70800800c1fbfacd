"""The comparisons that the tests make both on the CPU and on a GPU."""

import random

import numpy as np
import torch

from decoding.sampling.nucleus import speeds
from model.checkpoint import Checkpoint
from model.runner import Runner
from model.scheduling.batch import Batch, Chunk, pages_for
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from model.survey import RANKED_LEADERS, Question
from model.torch_backend.attention import PagedAttention, Scoring
from model.torch_backend.cache import KvCache, LayerShape
from model.torch_backend.tiles import CPU_LIMITS, GPU_LIMITS, Limits, Packed

LIMITS = {
    "a CPU's limits": CPU_LIMITS,
    "a GPU's limits": GPU_LIMITS,
    "tiny limits": Limits(gathered=3000, masked=4000, queries=7, segment_pages=2, fixes_shapes=True),
}


def load(folder, precision="float32", device="cpu", context_length=512):
    return Runner(Checkpoint(str(folder)), precision, device, context_length, cache_bytes=2**21, threads=1)


def largest_error(runner, reference, lengths=(1, 16, 45, 200)):
    """Over prompts of several lengths, read in chunks in one batch and then decoded for a few steps."""
    rng = random.Random(0)
    scheduler = Scheduler(PagePool(runner.pages), max_rows=8, prefill_tokens=37)
    for length in lengths:
        scheduler.add(rng.choices(range(300), k=length), width=1)
    errors = []
    while len(errors) < 48:
        plan = scheduler.next_plan()
        for group, logits in zip(plan.ready, runner.run(plan.batch).next_logits, strict=True):
            tokens = group.rows[0].tokens
            with torch.no_grad():
                errors.append(np.abs(reference(torch.tensor([tokens])).logits[0, -1].numpy() - logits).max())
            scheduler.advance(group, [(0, len(tokens) - group.prompt_length, rng.randrange(300))])
    assert all(len(group.rows[0].tokens) > group.prompt_length for group in scheduler.running)
    return np.max(errors)


def whole_attention(queries, keys, values, window, scoring):
    """One row, by the textbook."""
    keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("qhs,khs->hqk", queries, keys) * (scoring.scale or queries.shape[2] ** -0.5)
    if scoring.cap:
        scores = scoring.cap * torch.tanh(scores / scoring.cap)
    age = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
    scores[:, (age < 0) | (age >= (window or len(keys)))] = -torch.inf
    if scoring.sinks is not None:
        scores = torch.cat((scores, scoring.sinks[:, None, None].expand(-1, len(keys), 1)), 2)
    return torch.einsum("hqk,khs->qhs", scores.softmax(2)[..., : len(keys)], values).flatten(1)


def attention_error(limits, window, is_unusual, device, dtype):
    """Over rows on scattered pages, which are prefilled, extended by a few tokens each, and then decoded."""
    torch.manual_seed(0)
    scoring = Scoring(0.9, 2.0, torch.randn(6)) if is_unusual else Scoring()
    placed = scoring._replace(sinks=scoring.sinks.to(device)) if is_unusual else scoring
    lengths, steps = [6, 17, 17, 33, 40, 50, 700], [[1, 9, 9, 29, 36, 46, 695], [4, 7, 7, 1, 3, 1, 4], [1] * 7]
    rows = [[torch.randn(n, heads, size).to(dtype) for heads, size in ((6, 8), (2, 8), (2, 16))] for n in lengths]
    expected = [whole_attention(*(each.float() for each in row), window, scoring) for row in rows]
    free = iter(random.Random(0).sample(range(99), 99))
    pages = [tuple(next(free) for _ in range(pages_for(length))) for length in lengths]

    cache = KvCache([LayerShape(6, 2, 8, 16, window)], 99, dtype, device)
    for tensor in cache.layers[0]:
        tensor.fill_(torch.nan)  # which would show if any row read a page that is not its own
    cache.prepare(Batch(fresh_pages=[page for row in pages for page in row]))
    errors, starts = [], [0] * len(rows)
    for counts in steps:
        spans = [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]
        chunks = [
            Chunk([0] * count, span.start, own[: pages_for(span.stop)], True)
            for count, span, own in zip(counts, spans, pages, strict=True)
        ]
        *inputs, wanted = (
            torch.cat([row[span] for row, span in zip(part, spans, strict=True)])
            for part in (*zip(*rows, strict=True), expected)
        )
        mixed = PagedAttention(cache, Packed(chunks), limits)(0, *(each.to(device) for each in inputs), placed)
        errors.append((mixed.cpu().float() - wanted).abs().max())
        starts = [span.stop for span in spans]
    return torch.stack(errors).max()


def check_surveys(output_of):
    """Against each whole row, in float64. The rows have ties, masked tokens, NaN and infinity."""
    rng, logits = random.Random(0), 3 * torch.randn(9, 5003, generator=torch.Generator().manual_seed(0))
    logits[1], logits[2], logits[3, 50:] = logits[1].round(), 0, -torch.inf
    logits[6, 5002], logits[7, 11], logits[8] = torch.nan, torch.inf, -torch.inf
    output = output_of(logits)
    questions = [
        Question(row, rng.choice([1, 40, 170]), temperature, rng.getrandbits(64), rng.random() < 0.5)
        for row in rng.sample(range(9), 9)
        for temperature in (0, 1e-30, 0.05, 0.7, 1, 2, 1e30)
    ]
    for question, survey in zip(questions, output.surveys(questions), strict=True):
        assert (survey is None) == (question.row >= 6) or question.row == 2  # whose ties may be too many to list
        if survey is None:
            continue
        row = output.next_logits[question.row].astype(float)
        others = np.setdiff1d(np.arange(len(row)), survey.ids)
        assert (np.diff(survey.ids) > 0).all()
        assert (survey.logits == row[survey.ids]).all()
        assert (survey.favourite, survey.peak) == (row.argmax(), row.max())
        assert row[others].max() <= survey.floor <= np.sort(row)[-question.likeliest]
        assert len(survey.ids) < 400 or question.row == 1
        assert survey.log_total is None or np.isclose(survey.log_total, np.log(np.exp(row).sum()), rtol=1e-6)
        if question.temperature:
            weights = np.exp((row[others] - row.max()) / question.temperature)
            assert np.isclose(survey.weight, weights.sum(), rtol=2e-5, atol=1e-30)
            assert speeds(others, weights, question.key).max() <= max(survey.most_speed * (1 + 1e-4), 1e-25)
            if question.ranks_leaders and question.temperature >= 0.7 and question.row < 3:
                assert len(survey.heavier) == RANKED_LEADERS
            for leader, (least, most) in survey.heavier.items():
                assert least <= weights[row[others] > row[leader]].sum() * (1 + 2e-5) + 1e-30
                assert most >= weights[row[others] >= row[leader]].sum() * (1 - 2e-5) - 1e-30
