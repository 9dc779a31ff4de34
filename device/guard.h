// How torch reaches the current device, streams and events.
#ifndef TENON_DEVICE_GUARD_H_
#define TENON_DEVICE_GUARD_H_

namespace tenon {

void RegisterGuard();

}  // namespace tenon

#endif  // TENON_DEVICE_GUARD_H_
