// Include before Highway. Each target compiles the vector code once more, so x86 keeps three:
// the baseline, AVX2 and AVX-512. The later ones would also flush bfloat16's subnormals to zero.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_SIMD_TARGETS_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_SIMD_TARGETS_H_

#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_SIMD_TARGETS_H_
