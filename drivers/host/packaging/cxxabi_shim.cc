// The one function that conda-forge's oneDNN needs and libstdc++ lacks before GCC 14. The compiler
// calls it for an exception that escapes a noexcept function.
#include <cxxabi.h>

#include <exception>

extern "C" [[noreturn, gnu::visibility("default")]] void __cxa_call_terminate(
    void* exception) noexcept {
  // Marking it as caught lets the terminate handler describe it.
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}
