// Python runs signal handlers on its main thread alone, so a wait there just lets them run. During
// backward that thread is parked inside torch while autograd's does the waiting, so other threads
// learn of Ctrl-C from a C handler that is put in front of Python's.
#include "device/python_interrupt.h"

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <mutex>
#include <utility>

#include "device/driver/interrupt.h"

namespace tenon {
namespace {

namespace py = pybind11;
using Clock = std::chrono::steady_clock;

std::atomic<Clock::time_point> last_sigint{Clock::time_point::min()};
std::atomic<void (*)(int)> python_handler{nullptr};

void OnSigint(int number) {
  last_sigint = Clock::now();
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

bool SigintCameDuringThisWait() {
  InstallHandler();
  thread_local Clock::time_point last_check;
  const Clock::time_point now = Clock::now();
  const Clock::time_point previous = std::exchange(last_check, now);
  // After a long gap this is a new wait, which began about a slice ago.
  return last_sigint.load() > (now - previous > 20 * kWaitSlice ? now - 2 * kWaitSlice : previous);
}

std::exception_ptr CheckSignals() {
  const bool main_thread = gettid() == getpid();
  if (!main_thread && !SigintCameDuringThisWait()) return nullptr;
  if (Py_IsInitialized() == 0) return nullptr;
  const py::gil_scoped_acquire gil;
  try {
    if (main_thread) {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    } else {
      // A program with a handler of its own, say to save and stop, wants the step to finish.
      const py::module_ signal = py::module_::import("signal");
      TORCH_CHECK(!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler")),
                  "A wait for the tenon device was interrupted by Ctrl-C.");
    }
  } catch (const std::exception&) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace

void InterruptWaitsOnSignals() { SetInterruptCheck(CheckSignals); }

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
