"""Files that were saved while the device had another name."""

import io
import pickle

import pytest
import torch

from tests.support import put, ramp

formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
# From torch 2.16 on, the old format needs the full unpickler.
readers = pytest.mark.parametrize(
    ("zipped", "strict"), [(True, True), (True, False), (False, False)]
)


def saved_as_other(value, zipped=True):
    """The names have one length, and torch does not check a file's sums."""
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    return io.BytesIO(file.getvalue().replace(b"\0tenon", b"\0other"))


@readers
def test_tensors_and_devices_arrive_and_the_users_strings_stay(zipped, strict):
    x = put(ramp(2, 3))
    devices = [torch.device("tenon"), torch.device("tenon", 0), torch.device("cuda", 1)]
    file = saved_as_other([x, x[1], devices, "other:0"], zipped)
    whole, row, found, word = torch.load(file, weights_only=strict)
    assert whole.is_tenon
    assert torch.equal(whole.cpu(), ramp(2, 3))
    assert row.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
    assert (found, word) == (devices, "other:0")


@formats
def test_a_second_reading_starts_where_the_first_did(zipped):
    file = io.BytesIO(b"prefix" + saved_as_other(torch.device("tenon"), zipped).getvalue())
    file.seek(len("prefix"))
    assert torch.load(file, weights_only=False) == torch.device("tenon")


@pytest.mark.parametrize(
    "where",
    [
        "cpu",
        {"other:0": "cpu"},
        {"tenon:0": "cpu"},
        lambda storage, name: storage if name == "tenon:0" else None,
    ],
)
def test_map_location_may_use_either_name(where):
    assert torch.load(saved_as_other(put(ramp(2))), map_location=where).is_cpu


def test_a_misspelt_map_location_is_still_refused():
    with pytest.raises(RuntimeError, match="tagged with gpu"):
        torch.load(saved_as_other(put(ramp(2))), map_location="gpu")


@pytest.mark.parametrize(
    ("to", "cause"), [("tenon:99", "99"), ("other:1", "tagged with other:1"), ("gpu", "with gpu")]
)
def test_a_destination_that_fails_is_not_ignored(to, cause):
    with pytest.raises(RuntimeError, match=cause):
        torch.load(saved_as_other(put(ramp(2))), map_location={"other:0": to})


def test_a_function_may_send_a_storage_where_it_was():
    file = saved_as_other(put(ramp(2)))
    found = torch.load(
        file, map_location=lambda storage, name: storage.to(device=torch.device(name))
    )
    assert found.is_tenon


@pytest.mark.parametrize(
    ("where", "want"), [(None, "tenon"), ({"other:0": "cpu"}, "cpu"), ({"tenon:0": "cpu"}, "cpu")]
)
def test_fake_tensors_arrive(where, want):
    file = saved_as_other(put(ramp(2)))
    with torch._subclasses.FakeTensorMode():
        assert torch.load(file, map_location=where).device.type == want


def test_a_scaler_and_a_generator_work_again():
    generator = torch.Generator("tenon").manual_seed(5)
    file = saved_as_other([torch.amp.GradScaler("tenon"), generator])
    scaler, again = torch.load(file, weights_only=False)
    assert scaler._device == "tenon"
    draws = [torch.rand(3, device="tenon", generator=each) for each in (generator, again)]
    assert torch.equal(*draws)


@pytest.mark.parametrize("strict", [True, False])
def test_other_files_get_the_class_itself(strict):
    torch.load(saved_as_other(torch.device("tenon")), weights_only=strict)
    assert torch.load(saved_as_other(torch.device), weights_only=strict) is torch.device


def test_weights_only_stays_strict_in_the_second_reading():
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        torch.load(saved_as_other([torch.device("tenon"), print]), weights_only=True)
