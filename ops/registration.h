// Tells torch's dispatcher which operators the device serves, and gives each its router.
#ifndef TENON_OPS_REGISTRATION_H_
#define TENON_OPS_REGISTRATION_H_

namespace tenon {

// Call it once, after RegisterDevice: what is registered depends on what the driver offers.
void RegisterOperators();

}  // namespace tenon

#endif  // TENON_OPS_REGISTRATION_H_
