// Changes to extension types such as torch.device, which Python itself may not make.
#include <pybind11/pybind11.h>

#include <unordered_map>

namespace tenon {
namespace {

namespace py = pybind11;

PyTypeObject* TypeOf(const py::type& type) { return reinterpret_cast<PyTypeObject*>(type.ptr()); }

// Python's own assignment, so that it updates the type's slots and caches.
void SetTypeAttribute(const py::type& type, const py::str& name, const py::object& value) {
  auto& flags = TypeOf(type)->tp_flags;
  const auto immutable = flags & Py_TPFLAGS_IMMUTABLETYPE;
  flags &= ~immutable;
  const int status = PyObject_SetAttr(type.ptr(), name.ptr(), value.ptr());
  flags |= immutable;
  if (status != 0) throw py::error_already_set();
}

struct Constructor {
  newfunc stock;
  py::object callable_stock;
  py::object replacement;
};

// Guarded by the GIL. Entries stay, since a subclass keeps the constructor that it inherited.
std::unordered_map<PyTypeObject*, Constructor>& Constructors() {
  static auto* const constructors = new std::unordered_map<PyTypeObject*, Constructor>;
  return *constructors;
}

PyObject* Construct(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  PyTypeObject* base = type;
  while (!Constructors().contains(base)) base = base->tp_base;
  const Constructor entry = Constructors().at(base);
  if (entry.replacement.is_none()) return entry.stock(type, args, kwargs);
  return PyObject_CallFunctionObjArgs(entry.replacement.ptr(), entry.callable_stock.ptr(), type,
                                      args, kwargs, nullptr);
}

// `replacement(stock, cls, args[, kwargs])` makes the instances, until None is given. An assignment
// to `__new__` would not do: the original finds its C function through the slot that this sets.
void ReplaceConstructor(const py::type& type, const py::object& replacement) {
  newfunc& slot = TypeOf(type)->tp_new;
  const py::cpp_function callable(
      [stock = slot](const py::type& cls, const py::args& args, const py::kwargs& kwargs) {
        PyObject* made = stock(TypeOf(cls), args.ptr(), kwargs.empty() ? nullptr : kwargs.ptr());
        if (made == nullptr) throw py::error_already_set();
        return py::reinterpret_steal<py::object>(made);
      });
  Constructor& entry =
      Constructors().try_emplace(TypeOf(type), Constructor{slot, callable, {}}).first->second;
  entry.replacement = replacement;
  slot = replacement.is_none() ? entry.stock : Construct;
}

}  // namespace

void BindCudaScripts(py::module_ module) {
  module.def("set_type_attribute", SetTypeAttribute);
  module.def("replace_constructor", ReplaceConstructor);
}

}  // namespace tenon
