// Chooses each operator's route: a driver kernel, else the CPU's kernel, borrowed or staged.
#ifndef TENON_OPS_ROUTER_H_
#define TENON_OPS_ROUTER_H_

namespace tenon {

// Call it once, after RegisterDevice: what is registered depends on what the driver offers.
void RegisterOperators();

}  // namespace tenon

#endif  // TENON_OPS_ROUTER_H_
