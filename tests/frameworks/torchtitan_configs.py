"""For torchtitan's `--module`: a tiny Llama, and a Trainer that records each step. It must not
import torch_tenon.
"""

import dataclasses
import os

import torch
from torchtitan.models.common import ComplexRoPE
from torchtitan.models.llama3 import _build_llama3_layers, config_registry, model_registry
from torchtitan.trainer import Trainer


def whole(tensor):
    return tensor.detach().full_tensor().cpu()


class Recorder(Trainer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        pass

    def forward_backward_step(self, *, input_dict, labels, **options):
        self.record["batch"] = [
            input_dict["input"].cpu(),
            input_dict["positions"].cpu(),
            labels.cpu(),
        ]
        loss = super().forward_backward_step(input_dict=input_dict, labels=labels, **options)
        self.record["gradients"] = {name: whole(each.grad) for name, each in self.named()}
        return loss

    def named(self):
        for name, parameter in self.model_parts[0].named_parameters():
            yield name.replace("_checkpoint_wrapped_module.", ""), parameter

    def train_step(self, batches):
        record = self.record = {
            "device": (torch.empty(0, device=self.device).is_tenon, self.device.index),
            "lr": self.optimizers.optimizers[0].param_groups[0]["lr"],
        }
        record["weights"] = {name: whole(each) for name, each in self.named()}
        self.metrics_processor.logger.log = lambda metrics, step: record.update(metrics=metrics)
        torch.tenon.reset_op_stats()
        super().train_step(batches)
        record["calls"] = {row.op: row.calls for row in torch.tenon.op_stats()}
        record["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        torch.save(record, f"{os.environ['RECORDS']}/{self.step}-{os.environ['RANK']}.pt")


def _llama(attention):
    config = config_registry.llama3_debugmodel()
    config.model_spec = model_registry("debugmodel", attn_backend=attention)
    rope = ComplexRoPE.Config(dim=32, max_seq_len=512, theta=100)
    config.model_spec.model.layers = _build_llama3_layers(
        n_layers=2,
        dim=256,
        n_heads=8,
        n_kv_heads=4,
        hidden_dim=64,
        rope=rope,
        attn_backend=attention,
        fuse_qkv=False,
    )
    return Recorder.Config(
        **{each.name: getattr(config, each.name) for each in dataclasses.fields(config)}
    )


def flex():
    return _llama("flex")


def varlen():
    return _llama("varlen")
