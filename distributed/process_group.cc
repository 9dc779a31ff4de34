#include "distributed/process_group.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "distributed/checks.h"

namespace tenon {
namespace {

using c10d::OpType;
using WorkPtr = ProcessGroupTenon::WorkPtr;
using enum Primitive;

template <typename T>
std::shared_ptr<T> Shared(c10::intrusive_ptr<T> owner) {
  const auto holder = std::make_shared<c10::intrusive_ptr<T>>(std::move(owner));
  return {holder, holder->get()};
}

// An even list is described as the single tensor that it amounts to.
std::string OfEach(at::TensorList list) {
  const auto even = [&](const at::Tensor& tensor) { return tensor.numel() == list[0].numel(); };
  return Of(std::ranges::all_of(list, even) ? list.slice(0, 1) : list);
}

// A list by rank, with `tensor` for `rank` and nothing for the others.
Tensors OnlyFor(int64_t rank, const at::Tensor& tensor) {
  Tensors list(rank + 1);
  list[rank] = tensor;
  return list;
}

void AllToAll(Composer& composer, at::TensorList outputs, at::TensorList inputs) {
  composer.AllToAll(outputs, inputs);
}

Request InParts(const Tensors& outputs, const Tensors& inputs) {
  return {.call = {"all_to_all", "of " + DtypeName(inputs[0]) + " values in parts"},
          .outputs = outputs,
          .inputs = inputs,
          .compose = AllToAll,
          .has_parts = true};
}

Tensors SplitRows(const at::Tensor& tensor, const std::vector<int64_t>& splits, int world) {
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : -1;
  const std::vector<int64_t> sizes =
      splits.empty() ? std::vector<int64_t>(world, rows / world) : splits;
  TORCH_CHECK_VALUE(std::ssize(sizes) == world && std::ranges::min(sizes) >= 0 &&
                        c10::sum_integers(sizes) == rows,
                    "all_to_all cannot split the rows of a tensor of shape ", tensor.sizes(),
                    " into ", c10::IntArrayRef(sizes), " for ", world, " ranks.");
  return tensor.detach().split_with_sizes(sizes);
}

// Sends of a rank to itself are copies. Returns the other messages.
std::vector<Message> DeliverOwn(std::vector<Message> messages, int rank) {
  const auto own = std::ranges::stable_partition(messages, [&](auto& m) { return m.peer != rank; });
  std::vector<Message> sends, receives;
  for (const Message& message : own) (message.is_send ? sends : receives).push_back(message);
  std::ranges::stable_sort(sends, {}, &Message::tag);
  std::ranges::stable_sort(receives, {}, &Message::tag);
  TORCH_CHECK_VALUE(std::ranges::equal(sends, receives, {}, &Message::tag, &Message::tag), "Rank ",
                    rank, " can send to itself only in a batch that has the receive too.");
  for (size_t i = 0; i < sends.size(); ++i) CheckHolds("recv", receives[i].data, 1, sends[i].data);
  for (size_t i = 0; i < sends.size(); ++i) {
    receives[i].data.detach().copy_(sends[i].data.detach().reshape(receives[i].data.sizes()));
  }
  messages.erase(own.begin(), own.end());
  return messages;
}

// Never destroyed, since it holds a Python function.
ProcessGroupTenon::GroupMaker& make_group = *new ProcessGroupTenon::GroupMaker;

}  // namespace

// ---- The group's life

void ProcessGroupTenon::SetGroupMaker(GroupMaker maker) { make_group = std::move(maker); }

ProcessGroupTenon::ProcessGroupTenon(Membership group)
    : Backend(group.rank, group.world), group_(std::move(group)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): closing throws nothing of its own.
ProcessGroupTenon::~ProcessGroupTenon() {
  if (InBadFork()) {
    // Their threads are gone, and their connections are the parent's.
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new)
    static auto* const inherited = new std::vector<Channels>;
    inherited->push_back(channels_);
    return;
  }
  Disconnect("was destroyed");
}

std::string ProcessGroupTenon::Connect(const StorePtr& store, c10::DeviceIndex device,
                                       const GlooMaker& make_gloo) {
  device = ResolveDevice(device);
  const Board board(Shared(store), group_);
  const bool compare = c10d::debug_level() == c10d::DebugLevel::Detail;
  const Milliseconds limit = group_.timeout + kTimeoutGrace;
  std::string refusal;
  std::shared_ptr<Transport> driver = ConnectDriver(board, device, refusal), gloo;
  if (!driver || !driver->matches_freely()) gloo = WrapGloo(Shared(make_gloo("device", limit)));
  const Channels fresh = {
      std::make_shared<Channel>(board.Within("cpu"), nullptr,
                                WrapGloo(Shared(make_gloo("cpu", limit))), c10::kCPU, compare),
      std::make_shared<Channel>(board.Within("device"), driver, gloo, c10::Device(kTenon, device),
                                compare)};
  const std::scoped_lock lock(mutex_);
  channels_ = fresh;
  for (const auto& channel : fresh) channel->watchdog()->set_timeout(timeout_);
  batch_.reset();
  return refusal;
}

c10::intrusive_ptr<c10d::Backend> ProcessGroupTenon::split(
    const StorePtr& store, const std::vector<int>& ranks,
    const c10::intrusive_ptr<Options>& options) {
  for (const int rank : ranks) CheckRank("split_group", rank, size_);
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  std::unique_lock lock(mutex_);
  // torch asks once for each kind of device, with one store, and one backend serves them all.
  if (auto child = child_.lock(); child && child_store_.lock() == store) return child;
  lock.unlock();
  c10::intrusive_ptr<Backend> child = make_group(
      store, {options->group_name, int(own - ranks.begin()), int(ranks.size()), options->timeout});
  lock.lock();
  child_ = child;
  child_store_ = store;
  return child;
}

ProcessGroupTenon::Channels ProcessGroupTenon::channels() const {
  const std::scoped_lock lock(mutex_);
  return channels_;
}

std::shared_ptr<Channel> ProcessGroupTenon::ChannelFor(c10::Device device) const {
  UseDriver();
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(channels_[0], "Group ", group_.name, " has never been connected.");
  return channels_[device.is_cpu() ? 0 : 1];
}

bool ProcessGroupTenon::Flush(Patience patience) {
  if (InBadFork()) return false;
  bool healthy = true;
  for (const auto& channel : channels()) healthy &= channel && channel->watchdog()->Flush(patience);
  return healthy;
}

void ProcessGroupTenon::Disconnect(const std::string& reason) {
  if (InBadFork()) return;
  for (const auto& channel : channels()) {
    if (channel)
      channel->Close(c10::str("Group ", group_.name, " ", reason, " on rank ", rank_, "."));
  }
}

void ProcessGroupTenon::Abandon(const std::string& reason) {
  if (InBadFork()) return;
  for (const auto& channel : channels()) {
    if (channel) channel->watchdog()->Acknowledge();
  }
  Disconnect(reason);
}

void ProcessGroupTenon::shutdown() {
  try {
    Flush(Patience::kFull);
  } catch (const std::exception&) {
    Disconnect("was destroyed");
    throw;
  }
  Disconnect("was destroyed");
}

bool ProcessGroupTenon::ServedByDriver() const { return ChannelFor(kTenon)->served_by_driver(); }

std::vector<CallRecord> ProcessGroupTenon::RecentCalls() const {
  std::vector<CallRecord> calls = ChannelFor(kTenon)->watchdog()->Recent();
  std::ranges::move(ChannelFor(c10::kCPU)->watchdog()->Recent(), std::back_inserter(calls));
  std::ranges::stable_sort(calls, std::greater(), &CallRecord::started_seconds_ago);
  return calls;
}

c10::intrusive_ptr<c10d::Backend::Options> ProcessGroupTenon::getBackendOptions() {
  return c10::make_intrusive<Options>("tenon", group_.timeout);
}

void ProcessGroupTenon::WarnIfTooLong(Milliseconds timeout) const {
  if (timeout <= group_.timeout) return;
  TORCH_WARN_ONCE("Group ", group_.name, " was made with a timeout of ", group_.timeout.count(),
                  " ms, and no call can wait longer. Make a group with a longer timeout.");
}

void ProcessGroupTenon::setTimeout(Milliseconds timeout) {
  WarnIfTooLong(timeout);
  for (const c10::Device device : {c10::kCPU, kTenon}) {
    ChannelFor(device)->watchdog()->set_timeout(timeout);
  }
  const std::scoped_lock lock(mutex_);
  timeout_ = timeout;
}

uint64_t ProcessGroupTenon::getSequenceNumberForGroup() {
  return ChannelFor(kTenon)->watchdog()->collectives();
}

c10d::ErrorType ProcessGroupTenon::getError() {
  const bool failed =
      ChannelFor(kTenon)->watchdog()->failed() || ChannelFor(c10::kCPU)->watchdog()->failed();
  return failed ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
}

// ---- The way of every call

template <typename CallOptions>
WorkPtr ProcessGroupTenon::Submit(OpType type, Request request, const CallOptions& options,
                                  at::TensorList results) {
  const c10::Device device = CheckTensors(request.call.name, request.outputs, request.inputs);
  const std::shared_ptr<Channel> channel = ChannelFor(device);
  const auto work = c10::make_intrusive<TenonWork>(rank_, type);
  for (const at::Tensor& result : results.empty() ? request.outputs : results)
    work->AddResult(result);
  WarnIfTooLong(options.timeout);
  const auto timeout = options.timeout > kNoTimeout ? std::optional(options.timeout) : std::nullopt;
  const auto job = channel->Submit(std::move(request), device, options.asyncOp, timeout);
  work->Add(channel, job);
  const std::scoped_lock lock(mutex_);
  if (batch_ && batcher_ == std::this_thread::get_id()) batch_->Add(channel, job);
  return work;
}

WorkPtr ProcessGroupTenon::Submit(Tensors& tensors, Message message) {
  // The batch is taken for the checks, so that a bad message ends it: torch would leave it open.
  std::unique_lock lock(mutex_);
  c10::intrusive_ptr<TenonWork> batch;
  if (batcher_ == std::this_thread::get_id()) batch.swap(batch_);
  lock.unlock();
  const char* name = message.is_send ? "send" : "recv";
  message.data = Only(name, tensors);
  message.is_send ? CheckTensors(name, {}, tensors) : CheckTensors(name, tensors, {});
  if (message.peer != TENON_ANY_SOURCE || message.is_send || size_ == 1) {
    CheckRank(name, message.peer, size_);
  }
  TORCH_CHECK_VALUE(0 <= message.tag && message.tag < std::numeric_limits<int>::max(), name,
                    " needs a tag from 0 to 2147483646, but got ", message.tag, ".");
  if (batch) {
    lock.lock();
    batched_.push_back(std::move(message));
    return batch_ = batch;
  }
  const auto work =
      c10::make_intrusive<TenonWork>(rank_, message.is_send ? OpType::SEND : OpType::RECV);
  StartMessages({std::move(message)}, *work);
  return work;
}

void ProcessGroupTenon::StartMessages(std::vector<Message> messages, TenonWork& work) {
  for (const Message& message : messages) work.AddResult(message.data);
  messages = DeliverOwn(std::move(messages), rank_);
  while (!messages.empty()) {
    const c10::Device device = messages[0].data.device();
    const auto others = std::ranges::stable_partition(
        messages, [&](const Message& message) { return message.data.device() == device; });
    const std::shared_ptr<Channel> channel = ChannelFor(device);
    for (const auto& job : channel->Submit({messages.begin(), others.begin()})) {
      work.Add(channel, job);
    }
    messages.erase(messages.begin(), others.begin());
  }
}

void ProcessGroupTenon::startCoalescing() {
  auto batch = c10::make_intrusive<TenonWork>(rank_, OpType::COALESCED);
  batch->set_open(true);
  std::vector<Message> stale;
  const std::scoped_lock lock(mutex_);
  batch_.swap(batch);
  batched_.swap(stale);
  batcher_ = std::this_thread::get_id();
}

WorkPtr ProcessGroupTenon::endCoalescing() {
  std::unique_lock lock(mutex_);
  const c10::intrusive_ptr<TenonWork> work = std::move(batch_);
  std::vector<Message> messages = std::exchange(batched_, {});
  lock.unlock();
  TORCH_CHECK(work, "Group ", group_.name, " has no open batch to end.");
  StartMessages(std::move(messages), *work);
  work->set_open(false);
  return work;
}

WorkPtr ProcessGroupTenon::send(Tensors& tensors, int peer, int tag) {
  return Submit(tensors, {true, peer, tag});
}

WorkPtr ProcessGroupTenon::recv(Tensors& tensors, int peer, int tag) {
  CheckRank("recv", peer, size_);
  return Submit(tensors, {false, peer, tag});
}

WorkPtr ProcessGroupTenon::recvAnysource(Tensors& tensors, int tag) {
  return Submit(tensors, {false, TENON_ANY_SOURCE, tag});
}

// ---- Collectives

WorkPtr ProcessGroupTenon::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const int root = options.rootRank;
  CheckRank("broadcast", options.rootRank, size_);
  Only("broadcast", tensors);
  Request request{{"broadcast", Of(tensors) + " from rank " + std::to_string(root)}, tensors};
  // The root only reads, so its tensor may be an expanded one.
  if (root == rank_ && !tensors[0].is_non_overlapping_and_dense()) {
    request.outputs = {tensors[0].detach().contiguous()};
  }
  request.step = {.primitive = kBroadcast, .root = root};
  return Submit(OpType::BROADCAST, std::move(request), options, tensors);
}

WorkPtr ProcessGroupTenon::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  Request request{{"all_reduce", Of(tensors)}, tensors};
  const Reduction reduction =
      ToReduction("all_reduce", options.reduceOp, tensors, request.call.detail);
  if (std::ranges::any_of(tensors, &at::Tensor::is_sparse)) {
    Only("all_reduce of sparse values", tensors);
    request.compose = [](Composer& composer, auto outputs, auto) {
      composer.SumSparse(outputs[0]);
    };
  } else {
    request.step = {kAllReduce, reduction};
  }
  return Submit(OpType::ALLREDUCE, std::move(request), options);
}

WorkPtr ProcessGroupTenon::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  CheckRank("reduce", options.rootRank, size_);
  const at::Tensor& tensor = Only("reduce", tensors);
  Request request{{"reduce", Of(tensors) + " to rank " + std::to_string(options.rootRank)},
                  {options.rootRank == rank_ ? tensor : at::Tensor()},
                  tensors};
  request.compose = [reduction =
                         ToReduction("reduce", options.reduceOp, tensors, request.call.detail)](
                        Composer& composer, auto outputs, auto inputs) {
    composer.Reduce(outputs[0], inputs[0], reduction);
  };
  return Submit(OpType::REDUCE, std::move(request), options, tensors);
}

WorkPtr ProcessGroupTenon::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  CheckList("all_gather", Only("all_gather", outputs), group_, Only("all_gather", inputs));
  Request request{{"all_gather", OfEach(outputs[0])}, outputs[0], inputs};
  request.compose = [](Composer& composer, auto outs, auto ins) {
    composer.AllGather(outs, ins[0]);
  };
  return Submit(OpType::ALLGATHER, std::move(request), options);
}

WorkPtr ProcessGroupTenon::allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                               const c10d::AllgatherOptions& options) {
  const char* name = "all_gather_coalesced";
  Request request{{name}, {}, inputs};
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors by_rank;
    for (const Tensors& list : outputs) {
      TORCH_CHECK_VALUE(list.size() == inputs.size(), name, " needs ", inputs.size(),
                        " tensors in each rank's list, but got ", list.size(), ".");
      by_rank.push_back(list[i]);
    }
    CheckList(name, by_rank, group_, inputs[i]);
    request.outputs.insert(request.outputs.end(), by_rank.begin(), by_rank.end());
  }
  request.call.detail = Of(request.outputs);
  request.compose = [world = size_](Composer& composer, auto outs, auto ins) {
    for (size_t i = 0; i < ins.size(); ++i)
      composer.AllGather(outs.slice(i * world, world), ins[i]);
  };
  return Submit(OpType::ALLGATHER_COALESCED, std::move(request), options);
}

WorkPtr ProcessGroupTenon::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                           const c10d::AllgatherOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "all_gather needs an output for each input.");
  for (size_t i = 0; i < inputs.size(); ++i) CheckHolds("all_gather", outputs[i], size_, inputs[i]);
  return Submit(OpType::_ALLGATHER_BASE,
                {{"all_gather", Of(inputs)}, outputs, inputs, Step{kAllGather}}, options);
}

WorkPtr ProcessGroupTenon::_allgather_base(at::Tensor& output, at::Tensor& input,
                                           const c10d::AllgatherOptions& options) {
  Tensors outputs = {output}, inputs = {input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr ProcessGroupTenon::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                          const c10d::ReduceScatterOptions& options) {
  const char* name = "reduce_scatter";
  CheckList(name, Only(name, inputs), group_, Only(name, outputs));
  Request request{{name, OfEach(inputs[0])}, outputs, inputs[0]};
  request.compose = [reduction = ToReduction(name, options.reduceOp, outputs, request.call.detail)](
                        Composer& composer, auto outs, auto ins) {
    composer.ReduceScatter(outs[0], ins, reduction);
  };
  return Submit(OpType::REDUCE_SCATTER, std::move(request), options);
}

WorkPtr ProcessGroupTenon::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  const char* name = "reduce_scatter";
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), name, " needs an output for each input.");
  for (size_t i = 0; i < inputs.size(); ++i) CheckHolds(name, inputs[i], size_, outputs[i]);
  Request request{{name, Of(outputs)}, outputs, inputs};
  request.step = {kReduceScatter,
                  ToReduction(name, options.reduceOp, outputs, request.call.detail)};
  return Submit(OpType::_REDUCE_SCATTER_BASE, std::move(request), options);
}

WorkPtr ProcessGroupTenon::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                                const c10d::ReduceScatterOptions& options) {
  Tensors outputs = {output}, inputs = {input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr ProcessGroupTenon::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                                  const c10d::GatherOptions& options) {
  CheckRank("gather", options.rootRank, size_);
  const at::Tensor& input = Only("gather", inputs);
  const Tensors slots = options.rootRank == rank_ ? Only("gather", outputs) : Tensors();
  if (options.rootRank == rank_) CheckList("gather", slots, group_, input);
  for (const at::Tensor& slot : slots) CheckHolds("gather", slot, 1, input);
  const Call call{"gather", Of(inputs) + " to rank " + std::to_string(options.rootRank)};
  return Submit(OpType::GATHER, {call, slots, OnlyFor(options.rootRank, input), {}, AllToAll},
                options);
}

WorkPtr ProcessGroupTenon::gather_single(at::Tensor& output, at::Tensor& input,
                                         const c10d::GatherOptions& options) {
  std::vector<Tensors> slots;
  if (options.rootRank == rank_) {
    CheckHolds("gather_single", output, size_, input);
    TORCH_CHECK_VALUE(output.is_contiguous(), "gather_single needs a contiguous output.");
    slots.push_back(output.detach().view({size_, input.numel()}).unbind());
  }
  Tensors inputs = {input};
  return gather(slots, inputs, options);
}

WorkPtr ProcessGroupTenon::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                   const c10d::ScatterOptions& options) {
  CheckRank("scatter", options.rootRank, size_);
  const at::Tensor& output = Only("scatter", outputs);
  const Tensors parts = options.rootRank == rank_ ? Only("scatter", inputs) : Tensors();
  if (options.rootRank == rank_) CheckList("scatter", parts, group_, output);
  for (const at::Tensor& part : parts) CheckHolds("scatter", part, 1, output);
  const Call call{"scatter", Of(outputs) + " from rank " + std::to_string(options.rootRank)};
  return Submit(OpType::SCATTER, {call, OnlyFor(options.rootRank, output), parts, {}, AllToAll},
                options);
}

WorkPtr ProcessGroupTenon::alltoall(Tensors& outputs, Tensors& inputs,
                                    const c10d::AllToAllOptions& options) {
  const char* name = "all_to_all";
  TORCH_CHECK_VALUE(std::ssize(outputs) == size_ && std::ssize(inputs) == size_, name,
                    " needs lists with a tensor for each of ", size_, " ranks.");
  CheckList(name, outputs, group_, inputs[rank_]);
  CheckList(name, inputs, group_, outputs[rank_]);
  return Submit(OpType::ALLTOALL, InParts(outputs, inputs), options);
}

WorkPtr ProcessGroupTenon::alltoall_base(at::Tensor& output, at::Tensor& input,
                                         std::vector<int64_t>& output_splits,
                                         std::vector<int64_t>& input_splits,
                                         const c10d::AllToAllOptions& options) {
  const char* name = "all_to_all";
  CheckTensors(name, output, input);
  Request request =
      InParts(SplitRows(output, output_splits, size_), SplitRows(input, input_splits, size_));
  CheckHolds(name, request.outputs[rank_], 1, request.inputs[rank_]);
  if (output_splits.empty() && input_splits.empty()) {
    request = {{name, Of(input)}, {output}, {input}, Step{kAllToAll}};
  }
  return Submit(OpType::ALLTOALL_BASE, std::move(request), options, output);
}

// Always on the device's channel, where it follows the device's work and can be told from another
// collective that a peer calls in its place.
WorkPtr ProcessGroupTenon::barrier(const c10d::BarrierOptions& options) {
  const bool chosen = options.device && options.device->is_privateuseone();
  const c10::Device device(kTenon, ResolveDevice(chosen ? options.device->index() : -1));
  const at::Tensor token = at::empty({1}, at::TensorOptions(c10::kByte).device(device));
  Request request{{"barrier"}, {token}, {}, Step{kAllReduce, {TENON_MAX}}};
  request.is_barrier = true;
  return Submit(OpType::BARRIER, std::move(request), options);
}

}  // namespace tenon
