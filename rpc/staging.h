// Puts the tensors of an RPC message in host memory for the wire, and on devices at the other end.
//
// A note after the payload says where each tensor is to go. A request's note also holds the way
// back, so a callee needs to know nothing of its callers. A reply with no tensors has no note,
// since TensorPipe makes some of those by itself.
#ifndef TENON_RPC_STAGING_H_
#define TENON_RPC_STAGING_H_

#include <c10/core/GradMode.h>
#include <torch/csrc/distributed/rpc/rpc_agent.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "device/driver/loader.h"

namespace tenon {

using torch::distributed::rpc::DeviceMap;
using torch::distributed::rpc::Message;
using MessagePtr = c10::intrusive_ptr<Message>;

struct Note {
  std::vector<c10::Device> targets;
  DeviceMap way_back;

  // A byte for each device, and then the number of pairs in the way back.
  void AppendTo(std::vector<char>& payload) const {
    const auto add = [&](c10::Device device) {
      payload.push_back(char(device.is_cpu() ? 0 : device.index() + 1));
    };
    std::ranges::for_each(targets, add);
    for (const auto& [from, to] : way_back) {
      add(from);
      add(to);
    }
    payload.push_back(char(way_back.size()));
  }

  static Note TakeFrom(Message& message) {
    std::vector<char>& payload = message.payload();
    const auto take = [&] {
      TORCH_CHECK(!payload.empty(), "Every worker of the group must use the TENON RPC backend.");
      const auto byte = uint8_t(payload.back());
      payload.pop_back();
      return byte;
    };
    const auto take_device = [&] {
      const uint8_t code = take();
      return code == 0 ? c10::Device(c10::kCPU) : c10::Device(kTenon, c10::DeviceIndex(code - 1));
    };
    Note note;
    for (int pairs = take(); pairs > 0; --pairs) {
      const c10::Device to = take_device();
      note.way_back.emplace(take_device(), to);
    }
    for (size_t i = 0; i < message.tensors().size(); ++i) note.targets.push_back(take_device());
    std::ranges::reverse(note.targets);
    return note;
  }
};

// Copies each tensor to its target, and waits. Views of one storage stay so, as they do on the
// wire.
inline std::vector<at::Tensor> Move(std::vector<at::Tensor> tensors,
                                    const std::vector<c10::Device>& targets) {
  const c10::NoGradGuard no_grad;
  const auto storage_of = [](const at::Tensor& tensor) -> const c10::StorageImpl* {
    const bool plain = tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.numel() > 0;
    return plain ? tensor.storage().unsafeGetStorageImpl() : nullptr;
  };
  std::unordered_map<const c10::StorageImpl*, int> views;
  for (const at::Tensor& tensor : tensors) ++views[storage_of(tensor)];
  std::unordered_map<const c10::StorageImpl*, at::Tensor> moved;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor from = tensors[i];
    if (from.device() == targets[i]) continue;
    const c10::StorageImpl* storage = storage_of(from);
    if (from.is_sparse() && from.is_cpu()) {
      // The wire forgets that it was coalesced, and a future that orders streams takes no other.
      tensors[i] = from.coalesce().to(targets[i])._coalesced_(true);
    } else if (storage == nullptr || views[storage] == 1) {
      tensors[i] = from.to(targets[i]);
    } else {
      at::Tensor& bytes = moved[storage];
      if (!bytes.defined())
        bytes = from.new_empty({0}, at::kByte).set_(from.storage()).to(targets[i]);
      tensors[i] = bytes.new_empty({0}, from.scalar_type())
                       .set_(bytes.storage(), from.storage_offset(), from.sizes(), from.strides());
      tensors[i]._set_conj(from.is_conj());
      tensors[i]._set_neg(from.is_neg());
    }
    tensors[i].set_requires_grad(from.requires_grad());
  }
  return tensors;
}

// The message as it goes on the wire. `unmapped` gives the error for a device that `map` lacks.
template <typename Explain>
MessagePtr Stage(const Message& message, const DeviceMap& map, const Explain& unmapped) {
  Note note;
  for (const at::Tensor& tensor : message.tensors()) {
    const auto found = map.find(tensor.device());
    TORCH_CHECK(found != map.end() || tensor.is_cpu(), unmapped(tensor.device()));
    note.targets.push_back(found != map.end() ? found->second : tensor.device());
  }
  if (message.isRequest()) {
    for (const auto& [from, to] : map) note.way_back.emplace(to, from);
  }
  std::vector<char> payload = message.payload();
  if (message.isRequest() || !note.targets.empty()) note.AppendTo(payload);
  const std::vector<c10::Device> host(note.targets.size(), c10::kCPU);
  return c10::make_intrusive<Message>(std::move(payload), Move(message.tensors(), host),
                                      message.type(), message.id());
}

// Undoes Stage, and returns the way back. `devices` are those that the worker may use.
inline DeviceMap Unstage(Message& message, const std::vector<c10::Device>& devices,
                         const std::string& worker) {
  if (!message.isRequest() && message.tensors().empty()) return {};
  Note note = Note::TakeFrom(message);
  for (const c10::Device target : note.targets) {
    TORCH_CHECK(target.is_cpu() || std::ranges::count(devices, target) != 0, worker,
                " was sent a tensor for ", target,
                ", which is not among its RPC devices. Add it to ", "`devices` in the options of ",
                worker, ".");
  }
  message.tensors() = Move(message.tensors(), note.targets);
  return std::move(note.way_back);
}

}  // namespace tenon

#endif  // TENON_RPC_STAGING_H_
