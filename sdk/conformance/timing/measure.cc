// What the timings measure, and how.
#include "sdk/conformance/collectives/peer.h"
#include "sdk/conformance/numbers.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/timing/timing.h"
#include "sdk/extensions.h"
#include "tenon/ext/batch.h"

namespace tenon::conformance {
namespace {

// No size is tried at which one call is expected to take longer.
constexpr double kLongestKernel = 0.3, kLongestCollective = 3;

// The seconds for one of many calls that are queued together: the best of up to three rounds, each
// of about 10 ms. Ranks must `agree` on a time, since it decides how many calls they make.
double Time(Driver& driver, const TenonLaunch& launch, const std::function<void()>& call,
            const std::function<double(double)>& agree = std::identity()) {
  const auto each_of = [&](int calls) {
    const auto start = Clock::now();
    for (int i = 0; i < calls; ++i) call();
    Require(driver.Wait(launch), "stream_wait");
    return agree(SecondsSince(start) / calls);
  };
  double best = each_of(1);
  for (int round = 0; round < 3 && (round == 0 || best < 0.05); ++round) {
    // The fake core frees scratch memory only at a wait, so a round is short.
    best = std::min(best, each_of(static_cast<int>(std::clamp(0.01 / best, 1.0, 32.0))));
  }
  return best;
}

bool Fits(const Driver& driver, uint64_t bytes) {
  const uint64_t limit = driver.Info().max_allocation;
  return bytes <= driver.FreeMemory() / 4 && (limit == 0 || bytes <= limit);
}

void TimeCopy(int32_t to_device, int32_t from_device, Session& session) {
  Need(std::max(to_device, from_device) < session.device_count, "needs two devices");
  uint64_t bytes = 64 << 20;
  while (!Fits(session, bytes) && bytes > 1) bytes /= 2;
  Bytes host(bytes, 1);
  void* pinned = nullptr;
  const TenonLaunch launch = session.NewLaunch();
  const auto place = [&](int32_t device) {
    if (device != TENON_HOST_DEVICE) return session.Upload(session.NewLaunch(device), host);
    if (session.runtime->allocate_pinned == nullptr) return HostBuffer(host.data());
    Require(session.runtime->allocate_pinned(session.context, bytes, &pinned), "allocate_pinned");
    return HostBuffer(std::memset(pinned, 1, bytes));
  };
  const TenonBuffer to = place(to_device), from = place(from_device);
  const double seconds = Time(session, launch, [&] {
    const TenonStatus status = session.runtime->copy(session.context, &launch, &to, &from, bytes);
    Need(status != TENON_DECLINED, "declined");
    Require(status, "copy");
  });
  if (pinned != nullptr)
    Require(session.runtime->release_pinned(session.context, pinned), "release_pinned");
  // Within a device each byte crosses its memory twice, as a kernel's bytes are counted.
  Remark(
      Join(seconds, " ", to_device == from_device ? 2 * bytes : bytes, " ", session.device_count));
}

enum class Latency { kCopy, kKernel, kPortable, kWait, kEvent };

void TimeLatency(Latency kind, Session& session) {
  if (kind == Latency::kPortable) StartPortable(session);
  const TenonLaunch launch = session.NewLaunch(), other = session.NewLaunch();
  const bool kernel = kind == Latency::kKernel || kind == Latency::kPortable;
  std::unique_ptr<Trial> trial;
  // The simplest kernel that it has.
  for (const std::string_view name :
       {kernel ? "elementwise.add" : "copy", "fill", "cast.from_float32", "matmul.forward"}) {
    const Workload& workload = *std::ranges::find(Workloads(), name, &Workload::name);
    if (!trial) trial = Trial::Find(session, launch, workload, {1, 1, 1, 1, 1});
  }
  Need(trial != nullptr, "absent");
  TenonEvent* event = session.NewEvent();
  Remark(Join(Time(session, launch, [&] {
    trial->call.Run(launch, trial->block);
    if (kind == Latency::kWait) Require(session.Wait(launch), "stream_wait");
    if (kind != Latency::kEvent) return;
    session.Record(event, launch);
    session.QueueWait(other, event);
    session.Record(event, other);
    session.QueueWait(launch, event);
  })));
}

// Doubles the model's sizes for as long as the next call is expected to be quick, and to fit.
void TimeKernel(const Workload& workload, TenonDtype dtype, Session& session) {
  const auto work = [](const Call& call) { return call.flops > 0 ? call.flops : call.traffic; };
  const Call whole(session, workload, kTraining, dtype);
  const TenonLaunch launch = session.NewLaunch();
  double seconds = 0, done = 0;
  for (int64_t part = 32; part >= 1 && whole.offered; part /= 2) {
    const auto [tokens, width, vocabulary, sequence, head] = kTraining;
    Call call(session, workload,
              {tokens / part, width / part, vocabulary / part, sequence / part, head}, dtype);
    if (seconds * work(call) > kLongestKernel * done || !Fits(session, call.bytes)) break;
    const TenonBuffer block = session.Allocate(call.bytes);
    call.Fill(launch, block);
    // The first call may compile.
    const TenonStatus status = call.Run(launch, block);
    if (status != TENON_DECLINED) Require(status, workload.name);
    Require(session.Wait(launch), "stream_wait");
    seconds = done = 0;
    if (status == TENON_OK) {
      seconds = Time(session, launch, [&] { Require(call.Run(launch, block), workload.name); });
      done = work(call);
    }
    session.Release(block);
  }
  const double fraction = done / work(whole);
  Remark(Join(seconds > 0 ? seconds / fraction : 0, " ", fraction, " ", whole.traffic, " ",
              whole.flops, " ", workload.calls_per_step, " ",
              whole.offered ? "declined" : "absent"));
}

// `whole` has `bytes`, and `other` as many.
using Collective = TenonStatus (*)(Peer&, const TenonBuffer& whole, const TenonBuffer& other,
                                   uint64_t bytes);

template <auto function>
TenonStatus Single(Peer& peer, const TenonBuffer& whole, const TenonBuffer& other, uint64_t bytes) {
  using C = TenonCollectives;
  Need(peer.driver.collectives->*function != nullptr, "absent");
  const bool reduces = function == &C::all_reduce || function == &C::reduce_scatter;
  const bool splits = function != &C::all_reduce && function != &C::broadcast;
  return peer.Start(Request{function, function == &C::all_reduce ? other : whole, other,
                            bytes / (reduces ? 4 : 1) / (splits ? peer.world : 1),
                            reduces ? TENON_FLOAT32 : TENON_UINT8});
}

// As for a layer's parameters.
template <bool reduces>
TenonStatus Batch(Peer& peer, const TenonBuffer& whole, const TenonBuffer& other, uint64_t bytes) {
  constexpr int32_t kEntries = 8;
  const auto table = FindExtension<TenonBatches>(ExtensionsOf(peer.driver.tables), TENON_EXT_BATCH);
  Need(table.has_value(), "absent");
  const TenonDtype dtype = reduces ? TENON_FLOAT32 : TENON_UINT8;
  const uint64_t count = bytes / kEntries / peer.world / SizeOf(dtype);
  TenonBuffer outs[kEntries], ins[kEntries];
  TenonBatchEntry entries[kEntries];
  const TenonBatchEntry* list[kEntries];
  for (int32_t i = 0; i < kEntries; ++i) {
    outs[i] = Offset(whole, i * bytes / kEntries);
    ins[i] = Offset(other, i * bytes / kEntries);
    entries[i] = {sizeof(TenonBatchEntry), &outs[i], &ins[i], count,
                  reduces ? peer.world * count : count};
    list[i] = &entries[i];
  }
  const TenonCall call = {sizeof(call), "batch", ++peer.sequence, "", peer.may_block};
  const TenonBatch batch = {sizeof(batch), &call, list, kEntries, dtype, dtype, TENON_SUM, 1};
  return (reduces ? table->reduce_scatter : table->all_gather)(peer.driver.context, peer.comm,
                                                               &peer.launch, &batch);
}

TenonStatus Ring(Peer& peer, const TenonBuffer& whole, const TenonBuffer& other, uint64_t bytes) {
  return peer.Start({{true, (peer.rank + 1) % peer.world, 0, other, bytes},
                     {false, (peer.rank + peer.world - 1) % peer.world, 0, whole, bytes}});
}

void TimeCollective(Collective collective, Session& session) {
  Need(session.collectives->create != nullptr, "absent");
  Peer peer(session);
  if (collective == Ring) peer.OpenRoutes();
  const auto slowest = [&](double seconds) {
    for (const Bytes& each : peer.Share(Encode({seconds}, TENON_FLOAT64))) {
      seconds = std::max(seconds, Decode(each, TENON_FLOAT64)[0]);
    }
    return seconds;
  };
  std::string remark;
  double seconds = 0, before = 0;
  for (const uint64_t bytes : kCollectiveBytes) {
    // The least size is all latency, and predicts nothing.
    if (before > kCollectiveBytes[0] && seconds * bytes > kLongestCollective * before) break;
    const TenonBuffer whole = peer.Upload(Bytes(bytes)), other = peer.Upload(Bytes(bytes));
    seconds = Time(
        session, peer.launch, [&] { Require(collective(peer, whole, other, bytes), "the call"); },
        slowest);
    before = bytes;
    remark += Join(seconds, " ");
  }
  Remark(remark);
  peer.Share();
}

}  // namespace

Checks Timings() {
  using C = TenonCollectives;
  Checks rows = {
      {"copy.within_device", std::bind_front(TimeCopy, 0, 0)},
      {"copy.to_device", std::bind_front(TimeCopy, 0, TENON_HOST_DEVICE)},
      {"copy.to_host", std::bind_front(TimeCopy, TENON_HOST_DEVICE, 0)},
      {"copy.between_devices", std::bind_front(TimeCopy, 1, 0)},
      {"latency.copy", std::bind_front(TimeLatency, Latency::kCopy)},
      {"latency.kernel", std::bind_front(TimeLatency, Latency::kKernel)},
      {"latency.portable_kernel", std::bind_front(TimeLatency, Latency::kPortable)},
      {"latency.copy_and_wait", std::bind_front(TimeLatency, Latency::kWait)},
      {"latency.copy_and_two_events", std::bind_front(TimeLatency, Latency::kEvent)},
  };
  for (const TenonDtype dtype : {TENON_BFLOAT16, TENON_FLOAT32}) {
    for (const Workload& workload : KernelWorkloads()) {
      rows.push_back({Join("kernel.", workload.name, ".", NameOf(dtype)),
                      std::bind_front(TimeKernel, workload, dtype), /*world=*/1, /*patience=*/5});
    }
  }
  // FSDP's come first, and then DDP's.
  const std::pair<const char*, Collective> collectives[] = {
      {"all_gather", Single<&C::all_gather>},
      {"reduce_scatter", Single<&C::reduce_scatter>},
      {"batch_all_gather", Batch<false>},
      {"batch_reduce_scatter", Batch<true>},
      {"all_reduce", Single<&C::all_reduce>},
      {"all_to_all", Single<&C::all_to_all>},
      {"exchange", Ring},
      {"broadcast", Single<&C::broadcast>}};
  for (const auto& [name, collective] : collectives) {
    rows.push_back({Join("collective.", name), std::bind_front(TimeCollective, collective)});
  }
  return rows;
}

}  // namespace tenon::conformance
