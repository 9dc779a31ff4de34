// OpenCL 1.2, through an ICD loader that is opened at run time.
#ifndef TENON_DRIVERS_OPENCL_API_H_
#define TENON_DRIVERS_OPENCL_API_H_

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>

#include "drivers/common/error.h"

// The loader's function of that name. It throws in a child that was forked after the start.
#define CL(name) (::tenon::opencl::Lookup<decltype(&(name))>([] { return #name; }))
// Calls that throw their failures: one that returns its status, and one that returns an object.
#define CL_CALL(name, ...) ::tenon::opencl::Check(CL(name)(__VA_ARGS__), #name)
#define CL_MAKE(name, ...) ::tenon::opencl::Make(CL(name), #name, __VA_ARGS__)

namespace tenon::opencl {

using drivers::Error, drivers::Guard, drivers::Join;

void* Symbol(const char* name);
void RefuseForkedChild();
void Check(cl_int status, const char* call);

template <typename Function, typename Name>
Function Lookup(Name name) {
  static const auto function = reinterpret_cast<Function>(Symbol(name()));
  RefuseForkedChild();
  return function;
}

auto Make(auto function, const char* call, auto... arguments) {
  cl_int status = CL_SUCCESS;
  const auto made = function(arguments..., &status);
  Check(status, call);
  return made;
}

// The answer of one of the clGet*Info functions.
template <typename Value = std::string>
Value Info(auto query, auto... question) {
  Value value{};
  size_t bytes = sizeof(Value);
  if constexpr (std::is_same_v<Value, std::string>) {
    Check(query(question..., 0, nullptr, &bytes), "a query");
    value.resize(bytes);
    Check(query(question..., bytes, value.data(), nullptr), "a query");
    return value.c_str();
  } else {
    Check(query(question..., bytes, &value, nullptr), "a query");
    return value;
  }
}

}  // namespace tenon::opencl

#endif  // TENON_DRIVERS_OPENCL_API_H_
