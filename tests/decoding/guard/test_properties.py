"""The two properties that every leak through the pipeline would break. properties.py says how to try more cases."""

from contextlib import suppress

import pytest

from deployments.tokenizer.errors import ApiError
from tests.decoding.guard.pipeline import Pipeline
from tests.decoding.guard.properties import check_the_reply_is_an_offline_edit, check_the_secret_changes_nothing

ONCE_FAILED = [1900, 2035, 100677, 106117, 108444, 300172, 1004482, 1009184, 2001796, 4002740, 4006606]
ONCE_FAILED += [1008413, 5001370, 5001563, 5010456, 20014476, 20027519, 1674, 10036664, 10038671, 20040925]
ONCE_FAILED += [810, 881, 20062612, 20064712, 10084296]
ONCE_FAILED += [20081084, 20089828, 20094405, 20097252, 20098775, 20099646, 10114743, 20112159, 20120156, 10128229]
ONCE_FAILED += [20225038, 10232277, 10264867, 20272377, 10430902, 10447943, 10464310]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    pipeline = Pipeline(tmp_path_factory.mktemp("scripted"))
    yield pipeline
    pipeline.translator.checker.close()


def actions_in(check, pipeline, seeds):
    actions = []
    for seed in seeds:
        with suppress(ApiError):  # Some made-up requests are invalid.
            actions += {hit["action"] for hit in check(pipeline, seed).reply["blocklist"]["hits"]}
    return actions


def test_the_reply_is_an_offline_edit_of_the_models_final_text(pipeline):
    actions = actions_in(check_the_reply_is_an_offline_edit, pipeline, [*range(1000), *ONCE_FAILED])
    assert all(actions.count(action) > 30 for action in ("rewind", "mask", "redact", "stop", "report"))


def test_swapping_a_hidden_secret_changes_no_field_of_the_reply(pipeline):
    actions = actions_in(check_the_secret_changes_nothing, pipeline, [*range(250), *ONCE_FAILED])
    assert actions.count("redact") + actions.count("stop") > 150
