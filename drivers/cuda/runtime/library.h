// NVIDIA's libraries, which are found at run time, so that one build serves wherever they lie.
#ifndef TENON_DRIVERS_CUDA_RUNTIME_LIBRARY_H_
#define TENON_DRIVERS_CUDA_RUNTIME_LIBRARY_H_

#include <string>

namespace tenon::cuda {

// It stays loaded for good. Its failures are Errors with TENON_DECLINED, which say what to install.
class Library {
 public:
  // `file` is its soname, and `wheel` the package of NVIDIA's that has it.
  Library(std::string title, const std::string& file, const std::string& wheel);

  void* handle() const { return handle_; }
  void* Find(const char* function) const;

 private:
  std::string title_, cure_;
  void* handle_;
};

const Library& BlasLibrary();
const Library& CompilerLibrary();
// Also loads the two above, which it would otherwise look for by itself.
const Library& DnnLibrary();
const Library& CollectiveLibrary();
// Names each of the four that cannot be loaded, with its cure.
std::string MissingLibraries();

// A function of a library, with the type that its header gives it.
#define TENON_FUNCTION_OF(library, function)                                                      \
  ([] {                                                                                           \
    static const auto found = reinterpret_cast<decltype(&(function))>((library).Find(#function)); \
    return found;                                                                                 \
  }())

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_RUNTIME_LIBRARY_H_
