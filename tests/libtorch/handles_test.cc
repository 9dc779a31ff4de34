// <tenon/handles.h> in a program with no Python.
#include <ATen/ops/arange.h>
#include <gtest/gtest.h>
#include <tenon/handles.h>
#include <tenon/libtorch.h>

namespace tenon {
namespace {

TEST(Handles, ComeFromTheDriverOnceItIsLoaded) {
  const at::Tensor on_cpu = at::arange(6, at::kInt);
  EXPECT_THROW(BufferOf(on_cpu), c10::Error);
  Initialize("drivers/host/libtenon_host.so");
  EXPECT_THROW(BufferOf(on_cpu), c10::ValueError);

  const at::Tensor whole = on_cpu.to(c10::Device("tenon:1"));
  const TenonBuffer part = BufferOf(whole.slice(0, 4), Access::kWrite);
  EXPECT_EQ(part.memory, BufferOf(whole).memory);
  EXPECT_EQ(part.offset, BufferOf(whole).offset + 4 * sizeof(int));
  {
    const ExternalWork work("a library", whole.device());
    EXPECT_NE(work.context(), nullptr);
    EXPECT_EQ(work.launch()->device, 1);
    EXPECT_STREQ(work.launch()->label, "a library");
    *static_cast<int*>(part.address) += 10;
  }
  EXPECT_EQ(whole[4].item<int>(), 14);
  EXPECT_EQ(whole._version(), 1);
}

}  // namespace
}  // namespace tenon
