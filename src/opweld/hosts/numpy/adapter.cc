// Calls an op on NumPy arrays. One binary serves every CPython from 3.11 and every NumPy from 1.24.
#define Py_LIMITED_API 0x030B0000
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <algorithm>
#include <iterator>

#include "../../core/arena.h"
#include "opweld/dtypes.h"
#include "opweld/runtime.h"

namespace {

using opweld::DType;
using opweld::detail::kDTypes;

constexpr int kMaxListDepth = 8;

PyObject* errors;       // status -> exception class
PyObject* dtype_named;  // name -> numpy.dtype

// By position in kDTypes: NumPy's descriptor, once it is known.
PyArray_Descr* descriptors[std::size(kDTypes)];

bool dtype_of(const PyArray_Descr* descr, int64_t item_size, opweld_dtype* dtype) {
  if (!PyArray_ISNBO(descr->byteorder)) return false;
  const int number = descr->type_num;
  int code = -1;
  if (number == NPY_FLOAT || number == NPY_DOUBLE || number == NPY_HALF) code = OPWELD_CODE_FLOAT;
  else if (PyTypeNum_ISSIGNED(number)) code = OPWELD_CODE_INT;
  else if (PyTypeNum_ISUNSIGNED(number)) code = OPWELD_CODE_UINT;
  else if (number == NPY_CFLOAT || number == NPY_CDOUBLE) code = OPWELD_CODE_COMPLEX;
  else if (number == NPY_BOOL) code = OPWELD_CODE_BOOL;
  if (code >= 0) return *dtype = {uint8_t(code), uint8_t(8 * item_size), 1}, true;
  for (size_t i = 0; i < std::size(kDTypes); ++i) {
    if (descriptors[i] && descriptors[i]->typeobj == descr->typeobj) {
      return *dtype = opweld::detail::to_abi(kDTypes[i].dtype), true;
    }
  }
  return false;
}

// A new reference, or null with an error set.
PyArray_Descr* descriptor_of(opweld_dtype dtype) {
  size_t i = 0;
  while (kDTypes[i].dtype != opweld::detail::from_abi(dtype)) ++i;
  if (!descriptors[i]) {
    descriptors[i] = reinterpret_cast<PyArray_Descr*>(PyObject_CallFunction(dtype_named, "s", kDTypes[i].name));
  }
  Py_XINCREF(reinterpret_cast<PyObject*>(descriptors[i]));
  return descriptors[i];
}

struct Caller {
  const opweld_function* function;
  const opweld_op* op;
  PyObject* normalise;
};

class Call {
 public:
  explicit Call(const Caller& caller) : caller_(caller), op_(*caller.op) {}
  ~Call() {
    for (Held* held = held_; held; held = held->next) Py_DECREF(held->object);
  }

  // False, with no error set, if an argument is not of the plainest kind.
  bool read(PyObject* const* args) {
    opweld_arg* inputs = arena_.make<opweld_arg>(op_.input_count);
    opweld_value* attrs = arena_.make<opweld_value>(op_.attr_count);
    for (int i = 0; i < op_.input_count; ++i) {
      if (!read_input(*args++, op_.inputs[i]->flags, inputs[i])) return false;
    }
    for (int i = 0; i < op_.attr_count; ++i) {
      if (!read_value(*args++, attrs[i], 0)) return false;
    }
    request_.inputs = inputs, request_.input_count = op_.input_count;
    request_.attrs = attrs, request_.attr_count = op_.attr_count;
    return true;
  }

  PyObject* run() {
    results_ = arena_.make<PyObject*>(op_.output_count);
    std::fill_n(results_, op_.output_count, Py_None);
    request_.struct_size = sizeof request_;
    request_.host = this;
    request_.allocate = [](void* call, int32_t output, opweld_tensor* tensor) {
      return static_cast<Call*>(call)->allocate(output, *tensor);
    };
    request_.before_kernel = [](void* call) { static_cast<Call*>(call)->thread_ = PyEval_SaveThread(); };
    const opweld_status status = opweld_call(caller_.function, &request_);
    if (thread_) PyEval_RestoreThread(thread_);
    if (status != OPWELD_OK) return raise(status);
    if (op_.output_count <= 1) return Py_NewRef(op_.output_count ? results_[0] : Py_None);
    PyObject* tuple = PyTuple_New(op_.output_count);
    for (int i = 0; tuple && i < op_.output_count; ++i) PyTuple_SetItem(tuple, i, Py_NewRef(results_[i]));
    return tuple;
  }

 private:
  struct Held {
    PyObject* object;
    Held* next;
  };

  // Takes over a reference until the call ends.
  PyObject* hold(PyObject* object) {
    if (object) held_ = new (arena_.make<Held>(1)) Held{object, held_};
    return object;
  }

  // The items as a tuple, which no other thread can change while the kernel runs; or null.
  PyObject* frozen(PyObject* object) {
    if (PyTuple_CheckExact(object)) return object;
    if (!PyList_CheckExact(object)) return nullptr;
    if (PyObject* tuple = hold(PyList_AsTuple(object))) return tuple;
    throw std::bad_alloc();
  }

  bool read_input(PyObject* object, uint32_t flags, opweld_arg& arg) {
    arg = {};
    if (object == Py_None) return flags & OPWELD_PARAM_OPTIONAL;
    PyObject* items = nullptr;
    if ((flags & OPWELD_PARAM_LIST) && !(items = frozen(object))) return false;
    arg.count = items ? PyTuple_Size(items) : 1;
    arg.items = arena_.make<opweld_tensor>(arg.count);
    for (int64_t i = 0; i < arg.count; ++i) {
      if (!read_array(items ? PyTuple_GetItem(items, i) : object, flags, arg.items[i])) return false;
    }
    return true;
  }

  bool read_array(PyObject* object, uint32_t flags, opweld_tensor& tensor) {
    if (!PyArray_CheckExact(object)) return false;
    auto* array = reinterpret_cast<PyArrayObject*>(object);
    if ((flags & OPWELD_PARAM_MUTABLE) && !PyArray_ISWRITEABLE(array)) return false;
    const int rank = PyArray_NDIM(array);
    const int64_t item_size = PyArray_ITEMSIZE(array);
    int64_t* numbers = arena_.make<int64_t>(2 * rank);
    tensor = {PyArray_DATA(array), {OPWELD_DEVICE_CPU, 0}, rank, {}, numbers, numbers + rank, 0};
    if (!dtype_of(PyArray_DESCR(array), item_size, &tensor.dtype)) return false;
    for (int d = 0; d < rank; ++d) {
      const int64_t stride = PyArray_STRIDE(array, d);
      if (stride & (item_size - 1)) return false;
      tensor.shape[d] = PyArray_DIM(array, d);
      tensor.strides[d] = stride >> __builtin_ctzll(item_size);
    }
    return true;
  }

  // The core checks the value against the declared type.
  bool read_value(PyObject* object, opweld_value& value, int depth) {
    if (PyFloat_CheckExact(object)) return value = opweld_float(PyFloat_AsDouble(object)), true;
    if (PyBool_Check(object)) return value = opweld_bool(object == Py_True), true;
    if (object == Py_None) return value = {}, true;
    if (PyLong_CheckExact(object)) {
      int overflow;
      value = opweld_int(PyLong_AsLongLongAndOverflow(object, &overflow));
      return !overflow;
    }
    if (PyUnicode_CheckExact(object)) {
      Py_ssize_t size = 0;
      const char* text = PyUnicode_AsUTF8AndSize(object, &size);
      if (!text) PyErr_Clear();
      value = {OPWELD_VALUE_STRING, size, 0.0, text};
      return text;
    }
    PyObject* tuple = depth < kMaxListDepth ? frozen(object) : nullptr;
    if (!tuple) return false;
    const Py_ssize_t count = PyTuple_Size(tuple);
    opweld_value* items = arena_.make<opweld_value>(count);
    value = opweld_list(items, count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!read_value(PyTuple_GetItem(tuple, i), items[i], depth + 1)) return false;
    }
    return true;
  }

  int allocate(int32_t output, opweld_tensor& tensor) {
    if (thread_) PyEval_RestoreThread(thread_);  // the kernel has decided a size
    PyObject* array = nullptr;
    if (PyArray_Descr* descr = descriptor_of(tensor.dtype)) {
      static_assert(sizeof(npy_intp) == sizeof(int64_t));
      array = PyArray_NewFromDescr(&PyArray_Type, descr, tensor.ndim,
                                   reinterpret_cast<npy_intp*>(tensor.shape), nullptr, nullptr, 0, nullptr);
    }
    if (array) {
      results_[output] = hold(array);
      tensor.data = PyArray_DATA(reinterpret_cast<PyArrayObject*>(array));
    }
    if (thread_) thread_ = PyEval_SaveThread();
    return array == nullptr;
  }

  static PyObject* raise(opweld_status status) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_MemoryError)) return nullptr;
    PyErr_Clear();
    const char* text = opweld_last_error();
    PyObject* key = PyLong_FromLong(status);
    PyObject* kind = key ? PyDict_GetItem(errors, key) : nullptr;
    if (PyObject* message = PyUnicode_DecodeUTF8(text, strlen(text), "replace")) {
      PyErr_SetObject(kind ? kind : PyExc_RuntimeError, message);
      Py_DECREF(message);
    }
    Py_XDECREF(key);
    return nullptr;
  }

  const Caller& caller_;
  const opweld_op& op_;
  opweld_request request_{};
  PyObject** results_ = nullptr;
  PyThreadState* thread_ = nullptr;  // set while the GIL is released
  Held* held_ = nullptr;
  opweld::core::Arena arena_;
};

// Has Python turn the arguments into plain ones, or say what is wrong with them.
PyObject* call_normalised(const Caller& caller, PyObject* const* args, Py_ssize_t count) {
  PyObject* given = PyTuple_New(count);
  if (!given) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SetItem(given, i, Py_NewRef(args[i]));
  PyObject* plain = PyObject_CallObject(caller.normalise, given);
  Py_DECREF(given);
  if (!plain) return nullptr;
  struct Release {
    PyObject* object;
    ~Release() { Py_DECREF(object); }
  } release{plain};

  opweld::core::Arena arena;
  PyObject** items = arena.make<PyObject*>(count);
  for (Py_ssize_t i = 0; i < count; ++i) items[i] = PyTuple_GetItem(plain, i);
  Call call(caller);
  return call.read(items) ? call.run() : PyErr_Format(PyExc_SystemError, "opweld: unreadable argument");
}

PyObject* call(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Caller& caller = *static_cast<Caller*>(PyCapsule_GetPointer(self, nullptr));
  if (count != caller.op->input_count + caller.op->attr_count) {
    return PyErr_Format(PyExc_TypeError, "%s got %zd arguments", caller.op->name, count);
  }
  try {
    if (Call call(caller); call.read(args)) return call.run();
    return call_normalised(caller, args, count);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyMethodDef call_method = {"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
                           METH_FASTCALL, nullptr};

// Callers last as long as their libraries do, which is for good.
PyObject* make_caller(PyObject*, PyObject* args) {
  unsigned long long address;
  PyObject* normalise;
  if (!PyArg_ParseTuple(args, "KO", &address, &normalise)) return nullptr;
  const auto* function = reinterpret_cast<const opweld_function*>(address);
  auto* caller = new Caller{function, opweld_function_op(function), Py_NewRef(normalise)};
  PyObject* capsule = PyCapsule_New(caller, nullptr, nullptr);
  PyObject* result = capsule ? PyCFunction_New(&call_method, capsule) : nullptr;
  Py_XDECREF(capsule);
  return result;
}

PyObject* learn_dtype(PyObject*, PyObject* args) {
  const char* name;
  PyObject* descr;
  if (!PyArg_ParseTuple(args, "sO!", &name, &PyArrayDescr_Type, &descr)) return nullptr;
  for (size_t i = 0; i < std::size(kDTypes); ++i) {
    const bool is_foreign = PyTypeNum_ISUSERDEF(reinterpret_cast<PyArray_Descr*>(descr)->type_num);
    if (is_foreign && !descriptors[i] && strcmp(kDTypes[i].name, name) == 0) {
      descriptors[i] = reinterpret_cast<PyArray_Descr*>(Py_NewRef(descr));
    }
  }
  return Py_NewRef(Py_None);
}

PyObject* configure(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &errors, &dtype_named)) return nullptr;
  Py_INCREF(errors);
  Py_INCREF(dtype_named);
  return Py_NewRef(Py_None);
}

PyMethodDef methods[] = {
    {"configure", configure, METH_VARARGS, nullptr},
    {"learn_dtype", learn_dtype, METH_VARARGS, nullptr},
    {"make_caller", make_caller, METH_VARARGS, nullptr},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_adapter", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__adapter() {
  import_array();
  return PyModule_Create(&module);
}
