// How a workload's tensors are laid out, filled and compared.
#include <array>
#include <cmath>
#include <random>

#include "sdk/conformance/calls/workload.h"
#include "sdk/conformance/numbers.h"

namespace tenon::conformance {

Call::Call(Driver& driver, const Workload& workload, Sizes sizes, TenonDtype dtype, int variant)
    : driver(driver),
      workload(workload),
      sizes(sizes),
      dtype(dtype),
      variant(variant),
      table_(driver.kernels) {
  workload.describe(*this);
  bytes = next_;
}

TenonTensor* Call::In(Extents shape, double low, double high, TenonDtype own) {
  if (own == 0) own = dtype;
  auto &extents = *Lend(std::array<int64_t, 4>{}), &strides = *Lend(std::array<int64_t, 4>{});
  std::ranges::copy(shape, extents.begin());
  const auto rank = static_cast<int32_t>(shape.size());
  uint64_t count = 1;
  for (int dim = rank; dim-- > 0; count *= extents[dim]) strides[dim] = count;
  if (launch_ == nullptr) {
    regions_.push_back({next_, count, own, low, high});
    traffic += count * SizeOf(own);
  }
  const TenonBuffer* data = Lend(Offset(block_, next_));
  next_ += (count * SizeOf(own) + 255) / 256 * 256;
  return Lend(TenonTensor{sizeof(TenonTensor), data, own, rank, extents.data(), strides.data()});
}

TenonTensor* Call::Indices(Extents shape, int64_t limit) {
  indexes = true;
  return In(shape, 0, limit, TENON_INT64);
}

TenonTensor* Call::Transposed(TenonTensor* tensor) {
  for (const int64_t* list : {tensor->shape, tensor->strides}) {
    auto* last = const_cast<int64_t*>(list) + tensor->rank - 1;
    std::swap(last[-1], last[0]);
  }
  return tensor;
}

TenonTensor* Call::Expanded(TenonTensor* tensor, int dim, int64_t size) {
  const_cast<int64_t*>(tensor->shape)[dim] = size;
  const_cast<int64_t*>(tensor->strides)[dim] = 0;
  return tensor;
}

void Call::LaunchCopy(const TenonTensor* to, const TenonTensor* from) {
  offered = true;
  if (launch_ == nullptr) return;
  status_ = driver.runtime->copy(driver.context, launch_, to->data, from->data,
                                 to->shape[0] * SizeOf(dtype));
}

void Call::Fill(const TenonLaunch& launch, const TenonBuffer& block) const {
  // A long tensor repeats its first values, which the device copies.
  constexpr uint64_t kPeriod = 8191;
  std::minstd_rand random(variant + 1);
  std::vector<Bytes> patterns;
  for (const Region& region : regions_) {
    std::vector<double> values(std::min(region.count, kPeriod));
    for (double& value : values)
      value = std::uniform_real_distribution(region.low, region.high)(random);
    if (IsWhole(region.dtype)) {
      for (double& value : values) value = std::floor(value);
      if (bad_indices) values.back() = region.high;
    }
    const Bytes& pattern = patterns.emplace_back(Encode(values, region.dtype));
    const TenonBuffer start = Offset(block, region.begin);
    driver.Copy(launch, start, HostBuffer(pattern.data()), pattern.size());
    const uint64_t whole = region.count * SizeOf(region.dtype);
    for (uint64_t done = pattern.size(); done < whole; done *= 2) {
      driver.Copy(launch, Offset(start, done), start, std::min(done, whole - done));
    }
  }
  Require(driver.Wait(launch), "stream_wait");
}

TenonStatus Call::Run(const TenonLaunch& launch, const TenonBuffer& block,
                      const TenonKernels* table) {
  lent_.used = next_ = 0;
  table_ = table != nullptr ? table : driver.kernels;
  block_ = block;
  TenonLaunch own = launch;
  own.label = Lend(std::to_array(kCallsLabel))->data();
  launch_ = Lend(own);
  status_ = TENON_DECLINED;
  workload.describe(*this);
  return status_;
}

bool Call::Same(const char* found, const char* expected, bool exactly) const {
  for (const Region& region : regions_) {
    const uint64_t size = SizeOf(region.dtype), end = region.begin + region.count * size;
    if (std::memcmp(found + region.begin, expected + region.begin, end - region.begin) == 0)
      continue;
    if (exactly) return false;
    for (uint64_t at = region.begin; at < end; at += size) {
      const Tolerance loose = {TENON_BFLOAT16, IsHalf(dtype) ? 32.0L : 4.0L};
      if (!Matches(Load(found + at, region.dtype), Load(expected + at, region.dtype), region.dtype,
                   loose))
        return false;
    }
  }
  return true;
}

std::unique_ptr<Trial> Trial::Find(Driver& driver, const TenonLaunch& launch,
                                   const Workload& workload, Sizes sizes, int variant,
                                   TenonDtype dtype) {
  for (const TenonDtype each : {TENON_FLOAT32, TENON_BFLOAT16, TENON_FLOAT16}) {
    if (dtype != 0 && each != dtype) continue;
    // make_unique would have to move the call.
    std::unique_ptr<Trial> trial(
        new Trial{Call(driver, workload, sizes, each, variant)});  // NOLINT
    if (!trial->call.offered) break;
    const uint64_t bytes = trial->call.bytes;
    trial->before = driver.Allocate(2 * bytes, launch.device);
    trial->block = Offset(trial->before, bytes);
    trial->call.Fill(launch, trial->before);
    driver.Copy(launch, trial->block, trial->before, bytes);
    // On an idle stream, even a kernel that ignores the stream's order is undisturbed.
    Require(driver.Wait(launch), "stream_wait");
    const TenonStatus status = trial->call.Run(launch, trial->block);
    if (status == TENON_DECLINED) continue;
    Require(status, workload.name);
    trial->after = driver.Download<char>(launch, trial->block, bytes);
    return trial;
  }
  return nullptr;
}

bool Trial::Repeat(const TenonLaunch& launch) {
  call.driver.Copy(launch, block, before, call.bytes);
  const TenonStatus status = call.Run(launch, block);
  if (status != TENON_DECLINED) Require(status, call.workload.name);
  return status == TENON_OK;
}

bool Trial::Agrees(const TenonLaunch& launch, bool exactly) {
  return call.Same(call.driver.Download<char>(launch, block, call.bytes).data(), after.data(),
                   exactly);
}

}  // namespace tenon::conformance
