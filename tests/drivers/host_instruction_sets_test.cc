#include "drivers/host/kernels/support/instruction_sets.h"
#include "gtest/gtest.h"

namespace tenon::host {
namespace {

struct Set {
  const char* name;  // As ONEDNN_MAX_CPU_ISA takes it.
  dnnl_cpu_isa_t set;
  bool bfloat16, float16;
};

constexpr Set kSets[] = {
    {"SSE41", dnnl_cpu_isa_sse41, false, false},
    {"AVX", dnnl_cpu_isa_avx, false, false},
    {"AVX2", dnnl_cpu_isa_avx2, false, false},
    {"AVX2_VNNI", dnnl_cpu_isa_avx2_vnni, false, false},
    // It converts 16-bit values, and cannot multiply them.
    {"AVX2_VNNI_2", dnnl_cpu_isa_avx2_vnni_2, false, false},
    {"AVX512_CORE", dnnl_cpu_isa_avx512_core, false, false},
    {"AVX512_CORE_VNNI", dnnl_cpu_isa_avx512_core_vnni, false, false},
    {"AVX512_CORE_BF16", dnnl_cpu_isa_avx512_core_bf16, true, false},
    // Its float16 instructions add in float16.
    {"AVX512_CORE_FP16", dnnl_cpu_isa_avx512_core_fp16, true, false},
    {"AVX512_CORE_AMX", dnnl_cpu_isa_avx512_core_amx, true, false},
    {"AVX512_CORE_AMX_FP16", dnnl_cpu_isa_avx512_core_amx_fp16, true, true},
    {"AVX10_2_512", dnnl_cpu_isa_avx10_2_512, true, false},
    {"AVX10_2_512_AMX_2", dnnl_cpu_isa_avx10_2_512_amx_2, true, true},
};

TEST(HostInstructionSets, ProductsAreWidenedUnlessTheSetMultiplies16Bits) {
  for (const Set& each : kSets) {
    EXPECT_EQ(MultipliesIn16Bits(each.set, TENON_BFLOAT16), each.bfloat16) << each.name;
    EXPECT_EQ(MultipliesIn16Bits(each.set, TENON_FLOAT16), each.float16) << each.name;
  }
}

TEST(HostInstructionSets, OtherArchitecturesLeaveTheChoiceToOneDnn) {
  EXPECT_TRUE(MultipliesIn16Bits(dnnl_cpu_isa_default, TENON_BFLOAT16));
  EXPECT_TRUE(MultipliesIn16Bits(dnnl_cpu_isa_default, TENON_FLOAT16));
}

}  // namespace
}  // namespace tenon::host
