// Gives torch.profiler the device's work, as a child of its tracer, Kineto.
#ifndef TENON_PROFILER_KINETO_H_
#define TENON_PROFILER_KINETO_H_

namespace tenon {

void RegisterWithKineto();

}  // namespace tenon

#endif  // TENON_PROFILER_KINETO_H_
