#include "drivers/cuda/collectives/side_kernels.h"

#include <algorithm>

#include "drivers/cuda/compiler/compiler.h"

namespace tenon::cuda {
namespace {

// clang-format off
TENON_ALSO_FOR_THE_GPU(kLengthTypes,
  struct Lengths {
    long* at;
    long count, bytes[32];
    Reporter reporters[2];  // With none, the lengths are written and not compared.
  };
)
TENON_ALSO_FOR_THE_GPU(kDivisionTypes,
  struct Division {
    void* data;
    long count, threads;
    int element_size, divisor;
  };
)
// clang-format on

constexpr char kLengthKernel[] = R"(
TENON_KERNEL void tenon_main(const Lengths lengths) {
  if (TENON_THREAD != 0) return;
  for (int i = 0; i < lengths.count; ++i) {
    const long bytes = lengths.bytes[i];
    if (!lengths.reporters[0].fault) lengths.at[i] = bytes;
    if (lengths.at[i] == bytes) continue;
    post(lengths.reporters[0], Fault::kMessageLength, lengths.at[i], bytes);
    post(lengths.reporters[1], Fault::kMessageLength, lengths.at[i], bytes);
  }
}
)";

constexpr char kDivisionKernel[] = R"(
TENON_KERNEL void tenon_main(const Division division) {
  if (TENON_THREAD >= division.threads) return;
  for (long i = TENON_THREAD; i < division.count; i += division.threads) {
    if (division.element_size == 8) {
      ((double*)division.data)[i] /= division.divisor;
    } else if (division.element_size == 4) {
      ((float*)division.data)[i] /= division.divisor;
    } else {
      unsigned short* const at = (unsigned short*)division.data + i;
      union { unsigned bits; float value; } x = {(unsigned)*at << 16};
      if (x.value != x.value) continue;
      x.value /= division.divisor;
      *at = (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16;
    }
  }
}
)";

const TenonProgram& LengthProgram(Device& device) {
  static const std::string source = FaultSource() + kLengthTypes + kLengthKernel;
  return OwnProgram(device, source);
}

const TenonProgram& DivisionProgram(Device& device) {
  static const std::string source = std::string(kDivisionTypes) + kDivisionKernel;
  return OwnProgram(device, source);
}

void LaunchLengths(Call& call, Lengths table, std::span<const int64_t> lengths) {
  for (; !lengths.empty(); lengths = lengths.subspan(table.count), table.at += table.count) {
    table.count = std::min(std::ssize(lengths), std::ssize(table.bytes));
    std::copy_n(lengths.begin(), table.count, table.bytes);
    Launch(LengthProgram(call.device()), call.stream(), 1, &table);
  }
}

}  // namespace

void LoadSideKernels(Device& device) {
  LengthProgram(device);
  DivisionProgram(device);
}

void SetLengths(Call& call, int64_t* places, std::span<const int64_t> lengths) {
  LaunchLengths(call, {.at = places}, lengths);
}

void ExpectLengths(Call& call, int64_t* sent, std::span<const int64_t> expected, Fault* group) {
  if (expected.empty()) return;
  call.Checked([&](const Reporter& reporter) {
    LaunchLengths(call, {.at = sent, .reporters = {reporter, {group, 1, "an exchange"}}}, expected);
  });
}

void Divide(Device& device, cudaStream_t stream, void* data, TenonDtype dtype, int64_t count,
            int divisor) {
  const int64_t threads = std::min<int64_t>(count, 1 << 20);
  const Division division{data, count, threads, static_cast<int>(ElementSize(dtype)), divisor};
  Launch(DivisionProgram(device), stream, threads, &division);
}

}  // namespace tenon::cuda
