// A group that spans machines: the driver within each, and Gloo between them.
//
// In an all-gather, each rank sends its shard to its agent on every other machine, and the driver
// spreads it there. A reduce-scatter is the reverse, and the other two are built from these.
// machine_map.h says who the agents are. Gloo alone does everything else.
//
// Every call begins with a step of Gloo's, in which all the group's ranks compare their calls. So
// the driver never meets a rank that is late or that disagrees.
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "device/stream/event.h"
#include "distributed/transport/dense.h"
#include "distributed/transport/machine_map.h"
#include "distributed/transport/transport.h"

namespace tenon {
namespace {

using enum Primitive;
using Ranks = MachineMap::Ranks;
using Tensors = std::vector<at::Tensor>;

// A smaller tensor is quicker in Gloo's single round, though it crosses each link several times.
constexpr size_t kFewestBytes = 32 << 10;
// So much of each shard is reduced at a time, which bounds the memory for partial results.
constexpr int64_t kSliceBytes = 4 << 20;

// Every driver reduces these. Its optional features could differ from one machine to the next.
bool EveryDriverReduces(c10::ScalarType dtype, int32_t op) {
  switch (c10::toRealValueType(dtype)) {
    case c10::kHalf:
    case c10::kBFloat16:
    case c10::kFloat:
    case c10::kDouble:
      return true;
    case c10::kByte:
    case c10::kChar:
    case c10::kInt:
    case c10::kLong:
      return op <= TENON_MAX;
    default:
      return false;
  }
}

class MachinesTransport final : public Transport {
 public:
  MachinesTransport(Membership group, MachineMap map, std::shared_ptr<Transport> driver,
                    std::shared_ptr<Transport> gloo)
      : Transport(c10::kCPU, TENON_HAS_TAGS | TENON_HAS_ANY_SOURCE),
        group_(std::move(group)),
        map_(std::move(map)),
        driver_(std::move(driver)),
        gloo_(std::move(gloo)),
        lease_(driver_->device().index()) {}

  // These two speak for the driver, since the watchdog has Gloo as a link of its own. The reason is
  // withheld: it numbers the ranks as the group does, and a peer would renumber them. The peers
  // find it in the store.
  void Abort(const std::string& /*reason*/) override {
    aborted_ = true;
    driver_->Abort("the group has failed or was closed");
  }

  std::optional<std::string> Failure() const override {
    std::optional<std::string> failure = driver_->Failure();
    if (!failure || aborted_) return std::nullopt;
    // The watchdog names the call.
    const std::string title_end = " on group " + group_.name + ": ";
    const size_t at = failure->find(title_end);
    if (at < failure->find(": ")) failure->erase(0, at + title_end.size());
    return map_.Renumber(*failure);
  }

  bool spans_machines() const override { return true; }
  bool takes_lists() const override { return true; }
  bool Offers(Primitive primitive, c10::ScalarType dtype, int32_t reduction) const override {
    return gloo_->Offers(primitive, dtype, reduction);
  }

  void RunLists(const Call& call, at::TensorList outs, at::TensorList ins,
                Reduction reduction) override {
    gloo_->RunLists(call, outs, ins, reduction);
  }

  void Run(const Call& call, const Step& step) override {
    if (!Gains(step)) return gloo_->Run(call, step);
    if (!step.in.is_cpu()) Stream::Current(step.in.device().index()).Synchronize();
    const c10::StreamGuard guard(lease_.stream());
    try {
      RunInStages(call, step);
      lease_.stream().Synchronize();
    } catch (const std::exception&) {
      EndWork();
      throw;
    }
  }

 private:
  // It rests only on what the ranks compare.
  bool Gains(const Step& step) const {
    const at::Tensor& whole = step.primitive == kAllGather ? step.out : step.in;
    return step.primitive != kAllToAll && whole.nbytes() >= kFewestBytes &&
           (step.reduction.op == 0 || EveryDriverReduces(whole.scalar_type(), step.reduction.op));
  }

  // As with Gloo, nothing touches the tensors after a call has thrown, and only the channel raises
  // its failure.
  void EndWork() {
    Event end;
    end.Record(lease_.stream());
    if (!end.Query() && !driver_->Failure()) Abort("");
    const SignalScope prompt(Signals::kIgnored);
    end.Drain();
    end.ForgetFailures();
  }

  void RunInStages(const Call& call, const Step& step) {
    const c10::Device device = driver_->device();
    const at::Tensor source = Dense(step.in, device);
    const at::Tensor target = !step.out.defined()         ? source.new_empty(source.sizes())
                              : step.out.is_same(step.in) ? source
                                                          : DenseOutput(step.out, device);
    const c10::ScalarType dtype =
        step.reduction.op == 0 ? c10::kByte : c10::toRealValueType(source.scalar_type());
    const at::Tensor out = Flat(target, dtype), in = Flat(source, dtype);
    if (step.primitive == kAllGather) {
      AllGather(call, out, in);
    } else if (step.primitive == kBroadcast) {
      Broadcast(call, out, step.root);
    } else if (step.primitive == kReduceScatter) {
      Between().Run(call, {kAllGather, {}, 0, Rest(in), Rest(in)});  // It only compares the calls.
      ReduceScatter(call, out, in, step.reduction);
    } else {
      Between().Run(call, {kAllReduce, step.reduction, 0, Rest(out), Rest(in)});
      ReduceScatter(call, Shards(out, group_.rank), in, step.reduction);
      AllGather(call, out, Shards(out, group_.rank));
    }
    const bool only_read = step.primitive == kBroadcast && step.root == group_.rank;
    if (step.out.defined() && !only_read) Assign(step.out, target);
  }

  // With `informed`, the ranks on that rank's machine have the whole already.
  void AllGather(const Call& call, const at::Tensor& whole, const at::Tensor& own,
                 std::optional<int> informed = std::nullopt) {
    const auto needs = [&](int rank) { return !informed || !map_.Together(rank, *informed); };
    Tensors outs(group_.world), ins(group_.world);
    ins[group_.rank] = own;
    outs[group_.rank] = Shards(whole, group_.rank);
    for (const int agent : map_.agents()) {
      if (needs(agent)) ins[agent] = own;
    }
    if (!needs(group_.rank)) return Between().RunLists(call, outs, ins, {});
    for (const Ranks& row : map_.rows()) {
      if (const auto owner = map_.OwnerIn(row)) outs[*owner] = Shards(whole, *owner);
    }
    Between().RunLists(call, outs, ins, {});
    if (map_.columns() == 1) return;
    for (const Ranks& row : map_.rows()) {
      if (map_.IsBlock(row)) {
        const at::Tensor block = Shards(whole, row[0], map_.columns());
        Within(call, {kAllGather, {}, 0, block, outs[row[map_.column()]]});
        continue;
      }
      for (int column = 0; column < std::ssize(row); ++column) {
        const at::Tensor shard = Shards(whole, row[column]);
        Within(call, {kBroadcast, {}, column, shard, shard});
      }
    }
  }

  // A machine's partial sums of 16-bit values travel as float32, so that they are rounded once.
  void ReduceScatter(const Call& call, const at::Tensor& out, const at::Tensor& in,
                     Reduction reduction) {
    const bool orders = reduction.op == TENON_MIN || reduction.op == TENON_MAX;
    const bool widens = c10::isReducedFloatingType(in.scalar_type()) && !orders;
    const c10::ScalarType wide = widens ? c10::kFloat : in.scalar_type();
    Reduction within = reduction, between = {reduction.op};
    if (reduction.op == TENON_AVG) within.op = TENON_SUM;
    if (reduction.op == TENON_PREMUL_SUM) between.op = TENON_SUM;

    const int64_t count = out.numel(),
                  most = kSliceBytes / static_cast<int64_t>(c10::elementSize(wide));
    const at::Tensor shards = Shards(in, 0, group_.world).view({group_.world, count});
    for (int64_t start = 0; start < count; start += most) {
      const int64_t length = std::min(most, count - start);
      const at::Tensor slices = shards.narrow(1, start, length), own = out.narrow(0, start, length);
      Tensors partials(group_.world);
      for (const Ranks& row : map_.rows()) {
        at::Tensor partial = ReduceRow(call, slices, row, within, wide);
        if (const auto owner = map_.OwnerIn(row)) partials[*owner] = std::move(partial);
      }
      const at::Tensor& total = widens ? partials[group_.rank] : own;
      Between().ReduceFrom(call, map_.agents(), total, partials, between);
      Assign(own, total);
    }
  }

  // Reduces over this machine. `slices` has one for each rank of the group, and the result is for
  // this rank's column of the row. Past the row's end it means nothing.
  at::Tensor ReduceRow(const Call& call, const at::Tensor& slices, const Ranks& row,
                       Reduction reduction, c10::ScalarType wide) {
    const bool has_factor = reduction.op == TENON_PREMUL_SUM;
    if (map_.columns() == 1 && !has_factor) return slices[row[0]].to(wide);
    const bool scales = has_factor && !driver_->Offers(kReduceScatter, wide, reduction.op);
    const at::TensorOptions options = slices.options().dtype(wide);
    at::Tensor values;
    if (map_.IsBlock(row) && slices.is_contiguous() && slices.scalar_type() == wide && !scales) {
      values = slices.narrow(0, row[0], map_.columns());
    } else {
      values = at::empty({map_.columns(), slices.size(1)}, options);
      for (int column = 0; column < std::ssize(row); ++column) {
        values[column].copy_(slices[row[column]]);
      }
      if (scales) values.mul_(reduction.factor);
    }
    at::Tensor partial = at::empty({slices.size(1)}, options);
    Within(call, {kReduceScatter, scales ? Reduction{TENON_SUM} : reduction, 0, partial, values});
    return partial;
  }

  // The root scatters the shards and the ranks pass them on, so that its machine sends less than
  // two copies, however many machines there are.
  void Broadcast(const Call& call, const at::Tensor& data, int root) {
    const at::Tensor own = Shards(data, group_.rank), rest = Rest(data);
    const bool near = map_.Together(group_.rank, root);
    Tensors outs(group_.world), ins(group_.world);
    outs[root] = near ? own.narrow(0, 0, 0) : own;
    for (int rank = 0; rank < group_.world && group_.rank == root; ++rank) {
      if (!map_.Together(rank, root)) ins[rank] = Shards(data, rank);
    }
    Between().RunLists(call, outs, ins, {});
    if (rest.numel() != 0) Between().Run(call, {kBroadcast, {}, root, rest, rest});
    if (near && map_.columns() > 1) Within(call, {kBroadcast, {}, map_.ColumnOf(root), data, data});
    AllGather(call, data, own, root);
  }

  void Within(const Call& call, const Step& step) {
    // The details are left out, since they can name a root by the group's number.
    driver_->Run({call.name, "", call.sequence, /*may_block=*/true}, step);
  }

  // It waits for the device, so that Gloo never passes on what a failed step has left.
  Transport& Between() {
    lease_.stream().Synchronize();
    return *gloo_;
  }

  // A flat tensor is an equal shard for each rank, and a rest of fewer values than there are ranks.
  at::Tensor Shards(const at::Tensor& flat, int first, int number = 1) const {
    const int64_t count = flat.numel() / group_.world;
    return flat.narrow(0, first * count, number * count);
  }

  at::Tensor Rest(const at::Tensor& flat) const {
    const int64_t count = flat.numel() % group_.world;
    return flat.narrow(0, flat.numel() - count, count);
  }

  const Membership group_;
  const MachineMap map_;
  const std::shared_ptr<Transport> driver_, gloo_;
  const StreamLease lease_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace

std::shared_ptr<Transport> ConnectMachines(const GroupStore& store, c10::DeviceIndex device,
                                           std::shared_ptr<Transport> gloo, std::string& refusal) {
  const Membership& group = store.group();
  if (group.world < 3) return nullptr;
  MachineMap map = MachineMap::Discover(store);
  if (map.machines() == 1 || map.machines() == group.world) return nullptr;
  const Membership machine{group.name, map.column(), map.columns(), group.timeout};
  std::shared_ptr<Transport> driver;
  std::optional<std::string> objection;
  try {
    driver = OfferToDriver(store.WithPrefix(c10::str("driver/", map.neighbours()[0])), machine,
                           device, objection);
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(DistBackendError, false, map.Renumber(error.msg()));
  }
  if (objection) {
    objection = "it was offered " + NameRanks(map.neighbours()) +
                " as one machine, and declined those too: " + map.Renumber(*objection);
  }
  refusal = store.WithPrefix("vote").Vote(objection).value_or("");
  if (!refusal.empty()) return nullptr;
  return std::make_shared<MachinesTransport>(group, std::move(map), std::move(driver),
                                             std::move(gloo));
}

}  // namespace tenon
