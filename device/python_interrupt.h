#ifndef TENON_DEVICE_PYTHON_INTERRUPT_H_
#define TENON_DEVICE_PYTHON_INTERRUPT_H_

namespace tenon {

// Makes Python's signals end the core's waits (see interrupt.h). Call it with the GIL held.
void InterruptWaitsOnSignals();

}  // namespace tenon

#endif  // TENON_DEVICE_PYTHON_INTERRUPT_H_
