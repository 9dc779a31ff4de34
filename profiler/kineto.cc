#include "profiler/kineto.h"

#include <libkineto.h>
#include <output_base.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "device/stream/trace.h"

namespace tenon {
namespace {

using libkineto::ActivityType;
using libkineto::GenericTraceActivity;
using Types = std::set<ActivityType>;

// In the order of WorkKind.
constexpr std::array kSuffixes{" [driver]",    " [borrowed]",   " [staged]",
                               " [generated]", " [collective]", ""};
// Arrows need ids that differ from those of CUDA's tracer, which counts from 1.
constexpr int32_t kFirstArrow = 1 << 30;

libkineto::DeviceInfo DescribeDevice(int device) {
  const std::string name = c10::get_privateuse1_backend();
  return {device, device + libkineto::kExceedMaxPid, name, name + ":" + std::to_string(device)};
}

class Session final : public libkineto::IActivityProfilerSession {
 public:
  explicit Session(Types types) : types_(std::move(types)) { buffer_->gpuOpCount = 0; }

  void start() override { StartTrace(); }
  void stop() override { records_ = StopTrace(); }
  std::vector<std::string> errors() override { return {}; }

  void pushCorrelationId(uint64_t id) override { EnterTraceScope(ScopeKind::kOperator, id); }
  void popCorrelationId() override { LeaveTraceScope(ScopeKind::kOperator); }
  void pushUserCorrelationId(uint64_t id) override { EnterTraceScope(ScopeKind::kAnnotation, id); }
  void popUserCorrelationId() override { LeaveTraceScope(ScopeKind::kAnnotation); }

  void processTrace(libkineto::ActivityLogger& logger) override {
    processTrace(logger, [](int32_t) { return nullptr; }, 0, 0);
  }

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find,
                    int64_t start, int64_t /*end*/) override {
    const auto scope = [&](uint64_t id) { return id != 0 ? find(int32_t(id)) : nullptr; };
    std::set<int> devices;
    for (const TraceRecord& record : std::exchange(records_, {})) {
      AddWork(record, scope(record.origin.scope));
      if (const auto* annotation = scope(record.origin.annotation)) Annotate(record, *annotation);
      streams_.emplace(record.stream.device_index(), record.stream.id());
      devices.insert(record.stream.device_index());
    }
    for (const auto& activity : buffer_->activities) {
      if (types_.contains(activity->type())) logger.handleActivity(*activity);
    }
    for (const int device : devices) {
      if (device != 0) logger.handleDeviceInfo(DescribeDevice(device), start);
    }
  }

  // Kineto takes only one device this way. With none, it would call them all GPUs.
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    return streams_.empty() ? nullptr : std::make_unique<libkineto::DeviceInfo>(DescribeDevice(0));
  }

  std::vector<libkineto::ResourceInfo> getResourceInfos() override {
    std::vector<libkineto::ResourceInfo> infos;
    for (const auto& [device, stream] : streams_) {
      // The order of the numbers differs between versions of Kineto.
      libkineto::ResourceInfo info{0, 0, 0, "stream " + std::to_string(stream)};
      info.deviceId = device;
      info.id = info.sortIndex = stream;
      infos.push_back(info);
    }
    return infos;
  }

  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::move(buffer_);
  }

 private:
  GenericTraceActivity& Add(ActivityType type, const std::string& name, const TraceRecord& record) {
    buffer_->emplace_activity(buffer_->span, type, name);
    GenericTraceActivity& activity = *buffer_->activities.back();
    activity.device = int{record.stream.device_index()};
    activity.resource = int32_t(record.stream.id());
    activity.startTime = record.start;
    activity.endTime = record.end;
    return activity;
  }

  // As on CUDA, an arrow leads to the work from its launch on the host.
  void AddWork(const TraceRecord& record, const libkineto::ITraceActivity* scope) {
    GenericTraceActivity& launch =
        Add(ActivityType::PRIVATEUSE1_RUNTIME, c10::get_privateuse1_backend() + "Launch", record);
    launch.device = libkineto::processId();
    launch.resource = launch.threadId = record.origin.thread;
    launch.startTime = record.origin.time;
    launch.endTime = record.origin.time + 1;
    launch.flow.start = 1;

    const bool copies = record.kind == WorkKind::kCopy;
    GenericTraceActivity& work =
        Add(copies ? ActivityType::GPU_MEMCPY : ActivityType::CONCURRENT_KERNEL,
            record.name + kSuffixes.at(size_t(record.kind)), record);
    work.addMetadata("device", work.device);
    work.addMetadata("stream", work.resource);

    const int32_t id = next_arrow_++;
    for (GenericTraceActivity* each : {&launch, &work}) {
      each->id = id;
      each->flow.id = id;
      each->flow.type = libkineto::kLinkAsyncCpuGpu;
      each->linked = scope;
      each->addMetadata("correlation", id);
    }
  }

  // A record_function range is shown on each stream too, around its work there.
  void Annotate(const TraceRecord& record, const libkineto::ITraceActivity& annotation) {
    GenericTraceActivity*& range =
        ranges_[{record.origin.annotation, record.stream.device_index(), record.stream.id()}];
    if (range == nullptr) {
      range = &Add(ActivityType::GPU_USER_ANNOTATION, annotation.name(), record);
      range->id = int32_t(record.origin.annotation);
    }
    range->startTime = std::min(range->startTime, record.start);
    range->endTime = std::max(range->endTime, record.end);
  }

  const Types types_;
  std::vector<TraceRecord> records_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
  std::set<std::pair<int, int64_t>> streams_;
  std::map<std::tuple<uint64_t, int, int64_t>, GenericTraceActivity*> ranges_;
  int32_t next_arrow_ = kFirstArrow;
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const Types& availableActivities() const override { return available_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const Types& types, const libkineto::Config& /*config*/) override {
    const auto wanted = [&](ActivityType type) { return types.contains(type); };
    return std::ranges::any_of(available_, wanted) ? std::make_unique<Session>(types) : nullptr;
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      int64_t /*start_ms*/, int64_t /*duration_ms*/, const Types& types,
      const libkineto::Config& config) override {
    return configure(types, config);
  }

 private:
  const std::string name_ = c10::get_privateuse1_backend();
  const Types available_{ActivityType::CONCURRENT_KERNEL, ActivityType::GPU_MEMCPY,
                         ActivityType::GPU_USER_ANNOTATION};
};

}  // namespace

void RegisterWithKineto() {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<Profiler>(); });
}

}  // namespace tenon
