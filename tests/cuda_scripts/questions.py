"""The ways in which a script asks where a tensor is. Each is true of `x` on CUDA's device 1."""

import re

import torch
from torch.nn.utils.rnn import pack_sequence

SECOND = torch.device("cuda:1")


def by_match(x):
    match x.device.type:
        case "cuda":
            return True
    return False


TRACEABLE = {
    "type": lambda x: x.device.type == "cuda",
    "type_differs": lambda x: not x.device.type != "cuda",  # noqa: SIM202
    "type_in_tuple": lambda x: x.device.type in ("cuda", "xpu"),
    "type_in_set": lambda x: x.device.type in {"cuda", "xpu"},
    "type_as_key": lambda x: {"cuda": True}.get(x.device.type, False),
    "type_by_getattr": lambda x: getattr(x.device, "type", None) == "cuda",
    "type_matched": by_match,
    "name": lambda x: str(x.device) == "cuda:1",
    "name_starts": lambda x: str(x.device).startswith("cuda"),
    "name_contains": lambda x: "cuda" in str(x.device),
    "name_split": lambda x: str(x.device).split(":")[0] == "cuda",
    "name_sliced": lambda x: str(x.device)[:4] == "cuda",
    "name_formatted": lambda x: f"on {x.device}" == "on cuda:1",
    "name_formatted_by_method": lambda x: "{}".format(x.device) == "cuda:1",  # noqa: UP032
    "name_formatted_by_operator": lambda x: "%s" % x.device == "cuda:1",  # noqa: UP031
    "repr": lambda x: repr(x.device) == "device(type='cuda', index=1)",
    "equal": lambda x: x.device == torch.device("cuda", 1),
    "equal_to_a_constant": lambda x: x.device == SECOND,
    "equal_to_its_copy": lambda x: torch.device(x.device.type, x.device.index) == x.device,
    "in_list": lambda x: x.device in [torch.device("cuda:0"), SECOND],
    "is_cuda": lambda x: x.is_cuda,
    "tensor_type": lambda x: x.type() == "torch.cuda.FloatTensor",
}
QUESTIONS = TRACEABLE | {
    "as_key": lambda x: x.device in {SECOND: None},
    "name_by_pattern": lambda x: bool(re.fullmatch(r"cuda:\d", str(x.device))),
    "parameter": lambda x: torch.nn.Parameter(x).device.type == "cuda",
    "storage": lambda x: x.untyped_storage().is_cuda,
    "storage_device": lambda x: x.untyped_storage().device.type == "cuda",
    "packed": lambda x: pack_sequence([x]).is_cuda,
    "generator": lambda x: torch.Generator(x.device).device.type == "cuda",
    "typename": lambda x: torch.typename(x) == "torch.cuda.FloatTensor",
    "parsed": lambda x: torch._C._nn._parse_to("cuda:1")[0] == x.device,
    "module": lambda x: torch.get_device_module(x.device.type) is torch.cuda,
}


def branch_on(question):
    return lambda x: x + 1 if question(x) else x - 1


def settings(x):
    return {"device": SECOND, "name": str(x.device), "kind": x.device.type}
