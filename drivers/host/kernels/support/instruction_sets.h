// What an instruction set is good for. The sets are oneDNN's, so ONEDNN_MAX_CPU_ISA limits them.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_INSTRUCTION_SETS_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_INSTRUCTION_SETS_H_

#include "oneapi/dnnl/dnnl_types.h"
#include "tenon/driver.h"

namespace tenon::host {

// Each set has the bits of those that it extends.
constexpr bool Includes(dnnl_cpu_isa_t set, dnnl_cpu_isa_t part) { return (set & part) == part; }

// Whether to offer a 16-bit product to oneDNN as it is, and not widen it to float32 first. That
// pays only with instructions that multiply 16-bit values and add in float32. oneDNN takes the
// dtypes on other sets too, by emulation. For bfloat16 on AVX-512 that has a quarter of float32's
// speed, and with an odd number of terms it multiplies the last by a padding zero, so inf becomes
// NaN.
constexpr bool MultipliesIn16Bits(dnnl_cpu_isa_t set, TenonDtype dtype) {
  // oneDNN names no sets but x86's, and elsewhere has only reference code for what is missing.
  if (set == dnnl_cpu_isa_default) return true;
  if (dtype == TENON_BFLOAT16) return Includes(set, dnnl_cpu_isa_avx512_core_bf16);
  // The second has AMX's float16 instructions too, but not their bit.
  return Includes(set, dnnl_cpu_isa_avx512_core_amx_fp16) || set == dnnl_cpu_isa_avx10_2_512_amx_2;
}

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_INSTRUCTION_SETS_H_
