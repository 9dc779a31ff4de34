// The device's events, for the parts of torch that time it by themselves: DDP's statistics, and
// torch.autograd.profiler when it runs without Kineto.
#ifndef TENON_PROFILER_TIMERS_H_
#define TENON_PROFILER_TIMERS_H_

namespace tenon {

void RegisterTimers();

}  // namespace tenon

#endif  // TENON_PROFILER_TIMERS_H_
