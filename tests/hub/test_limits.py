"""Failures that pass: rate limits, and a transfer that loses its connection."""

from email.utils import formatdate
from types import SimpleNamespace

import datasets
import pytest
from huggingface_hub import HfApi

from maxent_grpo import rate_limits
from maxent_grpo.data.load import load_data
from maxent_grpo.data.options import DataOptions
from maxent_grpo.hub.repository import HubError, Repository

NOW = 1_000_000_000


@pytest.fixture
def waits(monkeypatch):
    slept = []
    monkeypatch.setattr(rate_limits, "time", SimpleNamespace(sleep=slept.append, time=lambda: NOW))
    return slept


@pytest.mark.parametrize(
    "headers",
    [{"RateLimit": '"api";r=0;t=55'}, {"Retry-After": "55"}, {"Retry-After": formatdate(NOW + 55, usegmt=True)}],
)
def test_a_rate_limit_is_waited_out_as_its_header_says(hub, waits, headers):
    repository = Repository("model").open()
    hub.failures["commit"], hub.failure_headers = [429] * 5, headers
    repository.commit({"a.txt": b"a"}, "one")
    assert waits == [56] * 5
    assert len(hub.commits) == 1


@pytest.mark.parametrize(("seconds", "waited"), [(3600, []), (250, [251, 251])])
def test_the_wait_has_a_limit(hub, waits, seconds, waited):
    repository = Repository("model").open()
    hub.failures["commit"], hub.failure_headers = [429] * 9, {"Retry-After": str(seconds)}
    with pytest.raises(HubError, match=f"429.*resets in {seconds} s"):
        repository.commit({"a.txt": b"a"}, "one")
    assert waits == waited


@pytest.mark.parametrize("failures", [2, 4])
def test_a_connection_error_of_the_transfer_is_retried_and_has_a_remedy(hub, monkeypatch, failures):
    repository, commit = Repository("model").open(), HfApi.create_commit
    errors = [ConnectionError("503 Service Unavailable")] * failures

    def failing(*args, **kwargs):
        if errors:
            raise errors.pop()
        return commit(*args, **kwargs)

    monkeypatch.setattr(HfApi, "create_commit", failing)
    if failures == 4:
        with pytest.raises(HubError, match=r"503.*try again later"):
            repository.commit({"a.txt": b"a"}, "one")
    else:
        repository.commit({"a.txt": b"a"}, "one")
    assert len(hub.commits) == (failures == 2)


def test_one_429_does_not_put_datasets_offline(hub, waits, monkeypatch):
    def load(*args, **kwargs):
        assert not datasets.config.HF_HUB_OFFLINE
        return datasets.Dataset.from_list([{"prompt": "1+1?", "answer": "2"}])

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(datasets, "load_dataset_builder", load)
    hub.failures["dataset"], hub.failure_headers = [429], {"RateLimit": '"api";r=0;t=3'}
    options = DataOptions(dataset_name="org/set", use_chat_template=False)
    unused = dict.fromkeys(("tokenizer", "max_prompt_tokens", "chat_template_kwargs"))
    assert len(load_data(options, seed=0, need_answers=True, **unused).train) == 1
    assert waits == [4]
