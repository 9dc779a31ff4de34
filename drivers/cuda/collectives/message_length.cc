#include "drivers/cuda/collectives/message_length.h"

#include "drivers/cuda/compiler/compiler.h"

namespace tenon::cuda {
namespace {

// clang-format off
TENON_ALSO_FOR_THE_GPU(kLengthSource,
  struct Length {
    void* at;
    long bytes;
    Reporter reporters[2];  // With none, the length is written and not compared.
  };
)
// clang-format on

constexpr char kKernel[] = R"(
TENON_KERNEL void tenon_main(const Length length) {
  long* const at = (long*)length.at;
  if (TENON_THREAD != 0) return;
  if (!length.reporters[0].fault) *at = length.bytes;
  if (*at == length.bytes) return;
  for (int i = 0; i < 2; ++i) post(length.reporters[i], Fault::kMessageLength, *at, length.bytes);
}
)";

const TenonProgram& ProgramOn(Device& device) {
  static const std::string source = FaultSource() + kLengthSource + kKernel;
  return OwnProgram(device, source);
}

}  // namespace

void LoadLengthKernel(Device& device) { ProgramOn(device); }

void SetLength(Call& call, const Tensor& place, int64_t bytes) {
  const Length length{place.data, bytes};
  Launch(ProgramOn(call.device()), call.stream(), 1, &length);
}

void ExpectLength(Call& call, const Tensor& sent, int64_t expected, Fault* group) {
  const TenonProgram& program = ProgramOn(call.device());
  call.Checked([&](const Reporter& reporter) {
    const Length length{sent.data, expected, {reporter, {group, 1, "an exchange"}}};
    Launch(program, call.stream(), 1, &length);
  });
}

}  // namespace tenon::cuda
