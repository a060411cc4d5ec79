// Between Python and C++: arguments, results and errors.
//
// A function's first argument is None, or a plan's list of addresses. In a plan, a tensor is the tuple
// (place in that list, offset in bytes, dtype, shape, strides), and otherwise itself.
#pragma once

#include <Python.h>

#include <array>
#include <memory>
#include <optional>
#include <stdexcept>
#include <tuple>

#include "../kernels.h"

namespace kge {

// Python has an error set.
struct PythonError {};

// Of at most two dimensions. Python keeps it alive for the length of the call.
struct Tensor {
  void* data = nullptr;
  PyObject* dtype = nullptr;
  int dimensions = 0;
  int64_t sizes[2] = {1, 1}, strides[2] = {1, 1};

  int64_t count() const { return sizes[0] * sizes[1]; }
  bool is_dense() const { return strides[0] == sizes[1] && strides[1] == 1; }
};

template <class X>
X checked(X result, X failure = X{}) {
  if (result == failure && PyErr_Occurred()) throw PythonError{};
  return result;
}

using Owned = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DECREF(object); })>;

class Reader {
 public:
  explicit Reader(PyObject* addresses) : addresses_(addresses) {}

  void read(PyObject* from, int64_t& to) const { to = checked(PyLong_AsLongLong(from), -1LL); }
  void read(PyObject* from, double& to) const { to = checked(PyFloat_AsDouble(from), -1.0); }
  void read(PyObject* from, bool& to) const { to = checked(PyObject_IsTrue(from), -1); }
  void read(PyObject* from, std::string& to) const { to = checked(PyUnicode_AsUTF8AndSize(from, nullptr)); }

  void read(PyObject* from, Tensor& to) const {
    if (addresses_ != Py_None) {
      const auto [place, offset] = std::pair(integer(from, 0), integer(from, 1));
      PyObject* address = checked(PyList_GetItem(addresses_, place));
      return describe(to, address, offset, item(from, 2), item(from, 3), item(from, 4));
    }
    static const auto names = std::array{name("data_ptr"), name("dtype"), name("shape"), name("stride")};
    const Owned address(checked(PyObject_CallMethodObjArgs(from, names[0], nullptr)));
    const Owned dtype(checked(PyObject_GetAttr(from, names[1]))),
        shape(checked(PyObject_GetAttr(from, names[2])));
    const Owned strides(checked(PyObject_CallMethodObjArgs(from, names[3], nullptr)));
    describe(to, address.get(), 0, dtype.get(), shape.get(), strides.get());
  }

  template <class X>
  void read(PyObject* from, std::optional<X>& to) const {
    if (from != Py_None) read(from, to.emplace());
  }

  template <class X>
  void read(PyObject* from, std::vector<X>& to) const {
    to.resize(checked<Py_ssize_t>(PySequence_Size(from), -1));
    for (size_t i = 0; i < to.size(); ++i) read(item(from, i), to[i]);
  }

  // A tuple, or a struct that lists its members as `fields()`.
  template <class... X>
  void read(PyObject* from, std::tuple<X...>& to) const {
    const size_t given = checked<Py_ssize_t>(PySequence_Size(from), -1);
    if (given > sizeof...(X)) throw std::invalid_argument("a kernel got too many arguments");
    // Those left out are None, which only an optional one takes.
    size_t i = 0;
    std::apply([&](auto&... field) { (read(i < given ? item(from, i++) : Py_None, field), ...); }, to);
  }

  template <class X>
  auto read(PyObject* from, X& to) const -> decltype(void(to.fields())) {
    auto fields = to.fields();
    read(from, fields);
  }

 private:
  static PyObject* name(const char* text) { return checked(PyUnicode_InternFromString(text)); }

  static PyObject* item(PyObject* from, size_t i) {
    return checked(PyList_Check(from) ? PyList_GetItem(from, i) : PyTuple_GetItem(from, i));
  }

  static int64_t integer(PyObject* from, size_t i) { return checked(PyLong_AsLongLong(item(from, i)), -1LL); }

  static void describe(Tensor& to, PyObject* address, int64_t offset, PyObject* dtype, PyObject* shape,
                       PyObject* strides) {
    to.data = static_cast<char*>(checked(PyLong_AsVoidPtr(address))) + offset;
    to.dtype = dtype;
    to.dimensions = checked<Py_ssize_t>(PyTuple_Size(shape), -1);
    if (to.dimensions > 2) throw std::invalid_argument("a kernel got a tensor of more than two dimensions");
    for (int i = 0; i < to.dimensions; ++i)
      to.sizes[i] = integer(shape, i), to.strides[i] = integer(strides, i);
  }

  PyObject* const addresses_;
};

inline PyObject* to_python(double value) { return PyFloat_FromDouble(value); }
inline PyObject* to_python(const std::string& value) { return PyUnicode_FromString(value.c_str()); }

// Calls the function while a `Guard` lives.
template <class Guard, class Result, class... Parameters>
PyObject* call(Result (*function)(Parameters...), PyObject* const* given, Py_ssize_t count) {
  try {
    if (count != 2) throw std::invalid_argument("a kernel takes addresses and a tuple of arguments");
    std::tuple<std::decay_t<Parameters>...> arguments;
    Reader(given[0]).read(given[1], arguments);
    const auto run = [&] {
      const Guard guard;
      return std::apply(function, arguments);
    };
    if constexpr (std::is_void_v<Result>) {
      run();
      return Py_NewRef(Py_None);
    } else {
      return to_python(run());
    }
  } catch (const PythonError&) {
  } catch (const Interrupted&) {
    // The signal's handler has set its error.
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "a kernel could not allocate its working memory");
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace kge
