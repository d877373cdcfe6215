"""`restore` on files that are damaged, foreign or stored by an earlier release."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from callback_support import Task, assert_equal, mlp
from pytorch_lightning.utilities.parsing import AttributeDict

from lightning_interventions import masks, modulations, restore
from lightning_interventions.errors import InterventionError

STORED = Path(__file__).parents[1] / "stored"


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_any_hyperparameters_are_passed_over_and_none_is_run(tmp_path):
    values = [argparse.Namespace(a=1), AttributeDict(a=1), np.float32(1), np.ones(2), tmp_path, Trap(tmp_path / "ran")]
    torch.save({"state_dict": mlp(1).state_dict(), "hyper_parameters": values}, tmp_path / "a.ckpt")
    assert_equal(restore(mlp(), tmp_path / "a.ckpt").state_dict(), mlp(1).state_dict())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [mlp(), [1, 2], {"state_dict": {"0.weight": Path()}}])
def test_a_file_without_plain_weights_is_named(content, tmp_path):
    torch.save(content, tmp_path / "odd.pt")
    with pytest.raises(InterventionError, match=r"odd\.pt"):
        restore(mlp(), tmp_path / "odd.pt")


def test_no_flipped_byte_loads_as_other_weights(tmp_path):
    torch.save(mlp(1).state_dict(), file := tmp_path / "a.pt")
    whole, rejected = file.read_bytes(), 0
    for position in range(0, len(whole), 11):
        file.write_bytes(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
        try:
            assert_equal(restore(mlp(), file).state_dict(), mlp(1).state_dict())
        except InterventionError:
            rejected += 1
    assert rejected > 368 * 4 // 11


def test_a_version_2_checkpoint_opens_whole():
    model = restore(Task(), STORED / "v2" / "callbacks" / "modulated.ckpt")
    assert modulations(model) == {"net.1": (0.7, "tanh"), "net.3": (0.7, "tanh")}
    assert [int(mask.sum()) for mask in masks(model).values()] == [64, 96, 24]


def test_weights_from_before_torch_used_zip_files_are_read(tmp_path):
    torch.save(mlp(1).state_dict(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert_equal(restore(mlp(), tmp_path / "old.pth").state_dict(), mlp(1).state_dict())
