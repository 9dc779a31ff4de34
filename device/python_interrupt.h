#ifndef TENON_DEVICE_PYTHON_INTERRUPT_H_
#define TENON_DEVICE_PYTHON_INTERRUPT_H_

namespace tenon {

// Makes Python's signals end the core's waits (see interrupt.h). Call it with the GIL held.
void InterruptWaitsOnSignals();

// Puts a handler of SIGINT in front of Python's, or takes it away. Without it, Ctrl-C ends only the
// main thread's waits. It changes the whole process, so a row of the patch table calls this.
void WatchSigint(bool enabled);

}  // namespace tenon

#endif  // TENON_DEVICE_PYTHON_INTERRUPT_H_
