"""Ops on DTensors, and accelerated models on several ranks. The ranks are processes, each with a simulator."""

import json

import pytest
from launching import torchrun
from places import SUPPORT

pytest.importorskip("transformers")
pytestmark = pytest.mark.exhaustive


def check(folder, ranks, *cases):
    torchrun(ranks, SUPPORT / "sharded_cases.py", folder, *cases)
    for rank in range(ranks):
        outcomes = json.loads((folder / f"{rank}.json").read_text())
        failures = [f"{case}, on rank {rank}: {outcomes[case]}" for case in cases if outcomes[case] != "passed"]
        assert not failures, "\n".join(failures)


def test_products_and_rows_on_dtensors(tmp_path):
    check(tmp_path, 2, "products", "rows", "refusals", "compiled", "layers")


def test_attention_and_recurrences_on_dtensors(tmp_path):
    check(tmp_path, 2, "sequences")


def test_a_mesh_of_two_axes(tmp_path):
    check(tmp_path, 4, "two_axes")


def test_data_parallelism(tmp_path):
    check(tmp_path, 2, "ddp", "fsdp", "fsdp_with_a_sharded_head", "fsdp_first", "fsdp_with_outputs_changed_in_place")


def test_tensor_parallelism(tmp_path):
    pytest.importorskip("accelerate")
    check(tmp_path, 2, "torchs_tensor_parallelism", "transformers_tensor_parallelism")
