// What the emulated NVRTC makes of a kernel: a shared library for the CPU, with these two symbols.
#ifndef TENON_TESTS_CUDA_EMULATED_BINARY_H_
#define TENON_TESTS_CUDA_EMULATED_BINARY_H_

// `emulated_sizes` has the bytes of each parameter, and then 0. `emulated_thread` runs one thread.
using EmulatedThread = void (*)(void** parameters, unsigned block, unsigned thread,
                                void (*barrier)());

#endif  // TENON_TESTS_CUDA_EMULATED_BINARY_H_
