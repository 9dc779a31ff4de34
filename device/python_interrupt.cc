// Python tells only its main thread of a signal. During backward that thread is parked inside torch
// while autograd's does the waiting, so other threads learn of Ctrl-C from a C handler that is put
// in front of Python's.
#include "device/python_interrupt.h"

#include <c10/core/DeviceType.h>
#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

#include "device/driver/interrupt.h"

namespace tenon {
namespace {

namespace py = pybind11;

std::atomic<void (*)(int)> python_handler{nullptr};

void OnSigint(int number) {
  CountCtrlC();
  python_handler.load()(number);
}

std::mutex handler_mutex;
bool watching = false;

// signal.signal() drops our handler, so this is asked anew at every check. Only the handler seen
// first is wrapped: another might itself call ours.
void InstallHandler() {
  const std::scoped_lock lock(handler_mutex);
  if (!watching) return;
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN) return;
  if (python_handler == nullptr) python_handler = handler;
  if (handler != python_handler) return;
  action.sa_handler = OnSigint;
  sigaction(SIGINT, &action, nullptr);
}

// From the C module behind `signal`: any Python code would run the pending handlers.
py::handle getsignal, default_int_handler;

std::exception_ptr CheckSignals(uint32_t ctrl_cs, bool run_handlers) {
  InstallHandler();
  const bool main_thread = gettid() == getpid();
  if ((!main_thread && ctrl_cs == 0) || Py_IsInitialized() == 0) return nullptr;
  const py::gil_scoped_acquire gil;
  try {
    if (main_thread && run_handlers && PyErr_CheckSignals() != 0) throw py::error_already_set();
    const bool has_own_handler = !getsignal(SIGINT).is(default_int_handler);
    if (main_thread && !has_own_handler) {
      if (PyOS_InterruptOccurred() == 0) return nullptr;
      PyErr_SetNone(PyExc_KeyboardInterrupt);
      throw py::error_already_set();
    }
    // A program with a handler of its own, say to save and stop, wants the step to finish. A second
    // Ctrl-C says that it will not.
    TORCH_CHECK(has_own_handler && ctrl_cs < 2, "A wait for the ", c10::kPrivateUse1,
                " device was interrupted by Ctrl-C.");
  } catch (const std::exception&) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace

void InterruptWaitsOnSignals() {
  const py::module_ signal = py::module_::import("_signal");
  getsignal = py::object(signal.attr("getsignal")).release();
  default_int_handler = py::object(signal.attr("default_int_handler")).release();
  SetInterruptCheck(CheckSignals);
}

void WatchSigint(bool enabled) {
  {
    const std::scoped_lock lock(handler_mutex);
    watching = enabled;
    struct sigaction action{};
    sigaction(SIGINT, nullptr, &action);
    if (!enabled && (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler == OnSigint) {
      action.sa_handler = python_handler;
      sigaction(SIGINT, &action, nullptr);
    }
  }
  InstallHandler();
}

}  // namespace tenon
