#include "distributed/health/threads.h"

#include <c10/util/Exception.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "device/driver/interrupt.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;

struct Pool {
  std::mutex mutex;
  std::condition_variable wanted;
  std::deque<std::function<void()>> tasks;
  size_t idle = 0;
};

// A forked child has none of the idle threads.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

void Serve(std::function<void()> task) {
  pthread_setname_np(pthread_self(), "tenon-worker");
  sigset_t for_main_thread;
  sigemptyset(&for_main_thread);
  sigaddset(&for_main_thread, SIGINT);
  pthread_sigmask(SIG_BLOCK, &for_main_thread, nullptr);
  const SignalScope signals(Signals::kIgnored);
  for (;;) {
    std::exchange(task, nullptr)();
    std::unique_lock lock(pool->mutex);
    ++pool->idle;
    const bool wanted = pool->wanted.wait_for(lock, 30s, [] { return !pool->tasks.empty(); });
    --pool->idle;
    if (!wanted) return;
    task = std::move(pool->tasks.front());
    pool->tasks.pop_front();
  }
}

}  // namespace

void Spawn(std::function<void()> task) {
  const std::scoped_lock lock(pool->mutex);
  if (pool->idle > pool->tasks.size()) {
    pool->tasks.push_back(std::move(task));
    return pool->wanted.notify_one();
  }
  try {
    std::thread(Serve, std::move(task)).detach();
  } catch (const std::system_error& error) {
    TORCH_CHECK(false, "Tenon cannot start a thread: ", error.what(),
                ". The process may be at its limit of threads or of address space.");
  }
}

std::optional<std::string> RunWithTimeout(std::chrono::milliseconds limit,
                                          std::function<std::optional<std::string>()> ask) {
  auto task = std::make_shared<std::packaged_task<std::optional<std::string>()>>(std::move(ask));
  auto answer = task->get_future();
  try {
    Spawn([task = std::move(task)] { (*task)(); });
    return answer.wait_for(limit) == std::future_status::ready ? answer.get() : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

std::chrono::nanoseconds PauseAfter(std::chrono::nanoseconds waited, Pauses pauses) {
  return std::clamp(waited / 8, pauses.shortest, pauses.longest);
}

void PollUntil(c10::function_ref<bool()> ready, Pauses pauses) {
  const auto start = std::chrono::steady_clock::now();
  BeginWait();
  while (!ready()) {
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
    std::this_thread::sleep_for(PauseAfter(waited, pauses));
    if (waited >= kWaitSlice) ThrowIfInterrupted();
  }
}

}  // namespace tenon
