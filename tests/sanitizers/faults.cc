// Commits the fault that its argument names. With no sanitizer, each ends with status 0.
#include <atomic>
#include <climits>
#include <string_view>
#include <thread>

namespace {

// Being volatile keeps the compiler from seeing the faults, or removing them.
volatile int one = 1, sink = 0;
int* volatile block = nullptr;

void ReadPastTheEnd() {
  block = new int[1]();
  sink = block[one];
  delete[] block;
}

// Many times, since a stale copy of the last address may still be on the stack.
void Leak() {
  for (int i = 0; i < 100; ++i) block = new int[1]();
}

void Race() {
  std::atomic<bool> written = false;
  std::thread other([&] {
    sink = 1;
    written.store(true, std::memory_order_relaxed);
  });
  // A relaxed flag makes the order certain, and still leaves the writes unsynchronized.
  while (!written.load(std::memory_order_relaxed)) std::this_thread::yield();
  sink = 2;
  other.join();
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view fault = argc > 1 ? argv[1] : "";
  if (fault == "read_past_the_end") ReadPastTheEnd();
  if (fault == "leak") Leak();
  if (fault == "overflow") sink = INT_MAX + one;
  if (fault == "race") Race();
}
