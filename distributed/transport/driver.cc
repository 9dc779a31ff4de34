#include <tenon/ext/batch.h>
#include <tenon/ext/routes.h>
#include <tenon/ext/split.h>

#include <utility>

#include "device/core_services.h"
#include "device/driver/dtypes.h"
#include "device/driver/errors.h"
#include "device/driver/visible_devices.h"
#include "device/memory/segments.h"
#include "distributed/transport/transport.h"
#include "ops/tensors.h"
#include "sdk/extensions.h"

namespace tenon {
namespace {

TenonBuffer BufferOf(const at::Tensor& tensor) {
  return Locate(tensor.device(), PlaceOf(tensor).address, tensor.nbytes());
}

TenonGroup Describe(const Membership& group, c10::DeviceIndex device, GroupStore& keys) {
  return {.size = sizeof(TenonGroup),
          .device = DriverIndex(device),
          .rank = group.rank,
          .world = group.world,
          .name = group.name.c_str(),
          .timeout_ns = std::chrono::nanoseconds(group.timeout + kTimeoutGrace).count(),
          .store = &keys};
}

class DriverTransport final : public Transport {
 public:
  DriverTransport(Membership group, c10::DeviceIndex device, TenonCommunicator* comm,
                  uint64_t features)
      : Transport({kTenon, device}, features), group_(std::move(group)), comm_(comm) {}

  ~DriverTransport() override { driver_.collectives.destroy(driver_.context, comm_); }

  void Abort(const std::string& reason) override {
    driver_.collectives.abort(driver_.context, comm_, reason.c_str());
  }

  std::optional<std::string> Failure() const override {
    if (driver_.collectives.query(driver_.context, comm_) == TENON_OK) return std::nullopt;
    return TakeFailure();
  }

  bool Offers(Primitive primitive, c10::ScalarType dtype, int32_t reduction) const override {
    if (reduction == 0) return FunctionOf(primitive) != nullptr;
    if (!ToDriverDtype(dtype) || dtype == c10::kBool || c10::isComplexType(dtype)) return false;
    if (dtype == c10::kShort && !Has(TENON_HAS_INT16)) return false;
    if (reduction == TENON_AVG) return Has(TENON_HAS_AVG) && c10::isFloatingType(dtype);
    if (reduction == TENON_PREMUL_SUM) return Has(TENON_HAS_PREMUL_SUM);
    return reduction <= TENON_MAX || Has(TENON_HAS_BITWISE);
  }

  void Run(const Call& call, const Step& step) override {
    const bool reduces = step.reduction.op != 0;
    const at::Tensor& counted = step.primitive == Primitive::kAllGather ? step.in : step.out;
    uint64_t count = reduces ? counted.numel() : counted.nbytes();
    if (step.primitive == Primitive::kAllToAll) count /= group_.world;
    NoteWrite(step.out);
    const TenonBuffer out = BufferOf(step.out), in = BufferOf(step.in);
    Launch(call, FunctionOf(step.primitive),
           TenonCollective{.size = sizeof(TenonCollective),
                           .out = &out,
                           .in = &in,
                           .count = count,
                           .dtype = reduces ? *ToDriverDtype(step.in.scalar_type()) : TENON_UINT8,
                           .reduction = step.reduction.op,
                           .root = step.root,
                           .premultiplier = step.reduction.factor});
  }

  std::optional<uint64_t> batch_features() const override {
    const bool whole = batches_.all_gather != nullptr && batches_.reduce_scatter != nullptr;
    return whole ? std::optional(batches_.features) : std::nullopt;
  }

  void RunBatch(const Call& call, const std::vector<Step>& steps) override {
    const Step& first = steps[0];
    const bool reduces = first.reduction.op != 0;
    const auto length = [&](const at::Tensor& t) -> uint64_t {
      return reduces ? t.numel() : t.nbytes();
    };
    const auto dtype = [&](const at::Tensor& t) {
      return reduces ? *ToDriverDtype(t.scalar_type()) : TENON_UINT8;
    };
    std::vector<TenonBuffer> outs(steps.size()), ins(steps.size());
    std::vector<TenonBatchEntry> entries(steps.size());
    std::vector<const TenonBatchEntry*> pointers(steps.size());
    for (size_t i = 0; i < steps.size(); ++i) {
      const Step& step = steps[i];
      NoteWrite(step.out);
      outs[i] = BufferOf(step.out);
      ins[i] = BufferOf(step.in);
      entries[i] = {.size = sizeof(TenonBatchEntry),
                    .out = &outs[i],
                    .in = &ins[i],
                    .count = length(reduces ? step.out : step.in),
                    .in_count = length(step.in)};
      pointers[i] = &entries[i];
    }
    Launch(call, reduces ? batches_.reduce_scatter : batches_.all_gather,
           TenonBatch{.size = sizeof(TenonBatch),
                      .entries = pointers.data(),
                      .count = static_cast<int32_t>(pointers.size()),
                      .dtype = dtype(first.out),
                      .in_dtype = dtype(first.in),
                      .reduction = first.reduction.op,
                      .premultiplier = first.reduction.factor});
  }

  void Exchange(const Call& call, const std::vector<Message>& messages) override {
    Transfer(call, messages, driver_.collectives.exchange, Has(TENON_HAS_TAGS));
  }

  bool has_routes() const override {
    return routes_.open != nullptr && routes_.query != nullptr &&
           routes_.exchange_in_order != nullptr && !Has(TENON_HAS_ANY_SOURCE);
  }

  void OpenRoute(bool is_send, int peer, void* token) override {
    Check(routes_.open(driver_.context, comm_, is_send, peer, token), "Connecting to a peer");
  }

  bool RouteIsOpen(bool is_send, int peer) override {
    const TenonStatus status = routes_.query(driver_.context, comm_, is_send, peer);
    if (status != TENON_PENDING) Check(status, "Connecting to a peer");
    return status == TENON_OK;
  }

  void ExchangeInOrder(const Call& call, const std::vector<Message>& messages) override {
    Transfer(call, messages, routes_.exchange_in_order, /*tagged=*/false);
  }

  bool splits() const override { return splits_.split != nullptr; }

  std::shared_ptr<Transport> Split(GroupStore* keys, int color) override {
    const c10::DeviceIndex index = device().index();
    const TenonGroup child = keys ? Describe(keys->group(), index, *keys) : TenonGroup{};
    TenonCommunicator* comm = nullptr;
    uint64_t features = 0;
    const TenonStatus status =
        splits_.split(driver_.context, comm_, color, keys ? &child : nullptr, &comm, &features);
    if (status != TENON_DECLINED) Check(status, "Splitting group " + group_.name);
    if (status == TENON_DECLINED || keys == nullptr) return nullptr;
    return std::make_shared<DriverTransport>(keys->group(), index, comm, features);
  }

 private:
  void Transfer(const Call& call, const std::vector<Message>& messages,
                decltype(TenonCollectives::exchange) function, bool tagged) {
    std::vector<TenonBuffer> buffers(messages.size());
    std::vector<TenonTransfer> transfers(messages.size());
    std::vector<const TenonTransfer*> pointers(messages.size());
    for (size_t i = 0; i < messages.size(); ++i) {
      const Message& message = messages[i];
      if (!message.is_send) NoteWrite(message.data);
      buffers[i] = BufferOf(message.data);
      transfers[i] = {.size = sizeof(TenonTransfer),
                      .is_send = message.is_send,
                      .peer = message.peer,
                      .tag = tagged ? message.tag : 0,
                      .data = &buffers[i],
                      .bytes = message.data.nbytes(),
                      .source = message.source};
      pointers[i] = &transfers[i];
    }
    Launch(call, function,
           TenonExchange{.size = sizeof(TenonExchange),
                         .transfers = pointers.data(),
                         .count = static_cast<int32_t>(pointers.size())});
  }

  TenonCollectiveFunction FunctionOf(Primitive primitive) const {
    const TenonCollectives& table = driver_.collectives;
    const TenonCollectiveFunction functions[] = {table.all_reduce, table.reduce_scatter,
                                                 table.all_gather, table.broadcast,
                                                 table.all_to_all};
    return functions[static_cast<int>(primitive)];
  }

  template <typename Function, typename Arguments>
  void Launch(const Call& call, Function function, Arguments arguments) {
    const TenonCall named{.size = sizeof(TenonCall),
                          .collective = call.name,
                          .sequence = call.sequence,
                          .detail = call.detail.c_str(),
                          .may_block = call.may_block};
    arguments.call = &named;
    // The label is all that a late failure says of its call, unless the driver reads TenonCalls.
    const std::string label =
        checks_calls() ? call.name : call.Title() + " on group " + group_.name;
    const Stream stream = Stream::Current(device().index());
    const Transport* const self = this;
    // A driver would pass a failed kernel's output on, and the peers would never know. A call that
    // may not block has waited for its inputs already.
    if (call.may_block && !stream.IsSoundFor(self, Caller::Current())) stream.Synchronize();
    const ScratchScope scratch(stream);
    const tenon::Launch launch(stream, label.c_str(), 0, self);
    Check(function(driver_.context, comm_, launch.get(), &arguments), call.name);
  }

  const Driver& driver_ = UseDriver();
  const TenonBatches batches_ =
      FindExtension<TenonBatches>(driver_.extensions, TENON_EXT_BATCH).value_or(TenonBatches{});
  const TenonRoutes routes_ =
      FindExtension<TenonRoutes>(driver_.extensions, TENON_EXT_ROUTES).value_or(TenonRoutes{});
  const TenonSplits splits_ =
      FindExtension<TenonSplits>(driver_.extensions, TENON_EXT_SPLIT).value_or(TenonSplits{});
  const Membership group_;
  TenonCommunicator* const comm_;
};

}  // namespace

std::shared_ptr<Transport> OfferToDriver(GroupStore keys, const Membership& group,
                                         c10::DeviceIndex device,
                                         std::optional<std::string>& objection) {
  const Driver& driver = UseDriver();
  const TenonGroup description = Describe(group, device, keys);
  TenonCommunicator* comm = nullptr;
  uint64_t features = 0;
  const TenonStatus status =
      driver.collectives.create(driver.context, &description, &comm, &features);
  if (status == TENON_OK) return std::make_shared<DriverTransport>(group, device, comm, features);
  if (status != TENON_DECLINED) ThrowFailure(status, "Connecting group " + group.name);
  objection = TakeFailure();
  return nullptr;
}

std::shared_ptr<Transport> ConnectDriver(const GroupStore& store, c10::DeviceIndex device,
                                         std::string& refusal) {
  if (UseDriver().collectives.create == nullptr) return nullptr;
  std::optional<std::string> objection;
  const auto transport =
      OfferToDriver(store.WithPrefix("driver"), store.group(), device, objection);
  refusal = store.WithPrefix("vote").Vote(objection).value_or("");
  return refusal.empty() ? transport : nullptr;
}

}  // namespace tenon
